"""Ways of differentiating through a region."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tests.cases.harness import Case, case, gradients, loss_of, train
from tests.cases.models import BATCH, DIM, Block, Model, batch


@case
def view_output_keeps_its_gradient():
    """The output is a reducing einsum, which returns a view of a temporary."""

    class B(Block):
        def forward(self, x):
            return torch.einsum("bd,bd->b", self.mlp(x), x)

    return Case(Model(B(), lambda out: out[:, None].expand(-1, DIM)), (batch(),))


@case
def no_input_requires_grad():
    """Everything before the block is frozen, yet the block must train."""
    model = Model(Block())
    model.stem.requires_grad_(False)
    return Case(model, (batch(requires_grad=False),))


@case
def detached_and_unused_outputs():
    """One output is detached; another is ignored, so its weights get no gradient at all."""

    class B(Block):
        def forward(self, x):
            h = self.mlp(x)
            return h, h.detach().abs(), self.side(x)

    class M(Model):
        def call_block(self, h):
            return self.block(h)[:2]

    return Case(M(B(side=nn.Linear(DIM, DIM)), lambda out: out[0] * out[1]), (batch(),))


@case
def inplace_on_input():
    """The block starts with an in-place activation, and the caller reuses that input."""

    class B(Block):
        def forward(self, x):
            return self.mlp(F.leaky_relu(x, 0.2, inplace=True))

    class M(Model):
        def call_block(self, h):
            return self.block(h) + h

    return Case(M(B()), (batch(),))


@case
def weight_updated_before_backward():
    """Overwriting a weight that backward needs raises, and does not give wrong gradients."""

    def drive(run, model, args, kwargs):
        loss = loss_of(run(*args))
        with torch.no_grad():
            model.block.mlp[-1].weight.mul_(2)
        try:
            torch.autograd.backward(loss)
        except RuntimeError:
            model.zero_grad()
            return "raised"
        return "did not raise"

    return Case(Model(Block()), (batch(),), drive=drive)


@case
def retain_graph():
    """Backward runs twice over one graph that contains dropout."""

    def drive(run, model, args, kwargs):
        logits, out = run(*args)
        loss_of(logits).backward(retain_graph=True)
        first = gradients(model, args, kwargs)
        loss_of(out).backward()
        return first

    return Case(Model(Block(nn.Dropout(0.5))), (batch(),), drive=drive)


@case
def autograd_grad():
    """torch.autograd.grad returns chosen gradients and leaves every .grad unset."""

    def drive(run, model, args, kwargs):
        return torch.autograd.grad(loss_of(run(*args)), [args[0], model.block.mlp[0].weight])

    return Case(Model(Block()), (batch(),), drive=drive)


@case(compile_differs=True)
def double_backward():
    """A gradient penalty differentiates the backward pass."""

    def drive(run, model, args, kwargs):
        (slope,) = torch.autograd.grad(loss_of(run(*args)), args, create_graph=True)
        slope.square().sum().backward()
        return slope

    return Case(Model(Block()), (batch(),), drive=drive)


@case(compile_differs=True)
def grad_inside_region():
    """The block returns a force: the gradient of an energy it computes itself."""

    class B(Block):
        def forward(self, x):
            return torch.autograd.grad(self.mlp(x).square().sum(), x, create_graph=True)[0]

    return Case(Model(B()), (batch(),))


@case(dynamo_breaks=True)
def func_grad():
    """torch.func.grad differentiates the model with respect to its input."""

    def drive(run, model, args, kwargs):
        return torch.func.grad(lambda x: loss_of(run(x)))(args[0].detach())

    return Case(Model(Block()), (batch(),), drive=drive)


@case(dynamo_breaks=True)
def vmap_then_backward():
    """The model runs under vmap and backward runs outside it."""

    def drive(run, model, args, kwargs):
        return train(lambda x: torch.vmap(lambda row: run(row))(x.expand(2, -1, -1)), model, args, kwargs)

    return Case(Model(Block()), (batch(),), drive=drive)


@case(compile_differs=True)
def forward_mode_then_backward():
    """A forward-mode tangent passes through the block and becomes part of the loss."""

    def drive(run, model, args, kwargs):
        def with_tangent(x):
            with forward_ad.dual_level():
                logits, _ = run(forward_ad.make_dual(x, torch.ones(BATCH, DIM)))
                return tuple(forward_ad.unpack_dual(logits))

        return train(with_tangent, model, args, kwargs)

    return Case(Model(Block()), (batch(),), drive=drive)


@case
def nested_regions():
    """The block calls itself, so the tool is nested in itself, around dropout."""

    class B(Block):
        def forward(self, x, depth=2):
            h = self.mlp(x)
            return self(h, depth - 1).tanh() + h if depth else h

    return Case(Model(B(nn.Dropout(0.5))), (batch(),))


@case
def torch_checkpoint_inside():
    """Code inside the region already uses torch.utils.checkpoint."""

    class B(Block):
        def forward(self, x):
            return checkpoint(self.mlp, x.tanh(), use_reentrant=False).tanh()

    return Case(Model(B()), (batch(),))


@case
def shared_weights():
    """A weight used in two region calls and outside them triggers its gradient hook once."""

    class M(Model):
        def call_block(self, h):
            return self.block(self.block(h))

    def drive(run, model, args, kwargs):
        calls = []
        model.stem.weight.register_post_accumulate_grad_hook(calls.append)
        return train(run, model, args, kwargs), len(calls)

    model = M(Block(hidden=DIM))
    model.block.mlp[0].weight = model.stem.weight
    return Case(model, (batch(),), drive=drive)


@case
def tensor_hook_inside():
    """A hook registered on an intermediate rescales its gradient exactly once."""

    class B(Block):
        def forward(self, x):
            h = self.mlp(x)
            if h.requires_grad:
                h.register_hook(lambda grad: grad * -2)
            return h.tanh()

    return Case(Model(B()), (batch(),))


@case(compile_differs=True)
def saved_output_overwritten():
    """Overwriting an output that backward needs raises, as it does in the plain model."""

    class B(Block):
        def forward(self, x):
            return self.mlp(x).tanh()

    def drive(run, model, args, kwargs):
        loss = loss_of(run(*args)[1].mul_(2))
        try:
            loss.backward()
        except RuntimeError as error:
            model.zero_grad()
            return "modified by an inplace operation" in str(error)
        return "did not raise"

    return Case(Model(B()), (batch(requires_grad=False),), drive=drive)


@case(untraceable=True, compile_differs=True)
def func_grad_inside_region():
    """The block differentiates part of itself with torch.func."""

    class B(Block):
        def forward(self, x):
            return self.mlp(torch.func.grad(lambda h: self.mlp(h).square().sum())(x))

    return Case(Model(B()), (batch(),))


@case
def inplace_on_views():
    """Slices of an intermediate are written in place, around an in-place activation."""

    class B(Block):
        def forward(self, x):
            h = self.mlp(x[None]).clone()
            h[..., :2] *= 3
            h[0, 1] = x[0]
            return self.mlp(h.relu_())[0]

    return Case(Model(B()), (batch(),))


@case(compile_differs=True)
def complex_and_conjugate():
    """Conjugate views carry a flag that their storage does not."""

    class B(Block):
        def forward(self, x):
            z = torch.fft.fft(self.mlp(x))
            return (z * z.conj() + z.mH.mH @ z.mH @ z).imag.tanh() + z.conj().imag.sin()

    return Case(Model(B()), (batch(),))


@case(compile_differs=True, untraceable=True)
def sparse_operand():
    """A sparse matrix multiplies an intermediate."""

    class B(Block):
        def forward(self, x):
            return self.mlp(torch.sparse.mm(torch.eye(BATCH).flip(0).to_sparse(), self.mlp(x)))

    return Case(Model(B()), (batch(),))


@case(untraceable=True)
def reentrant_checkpoint_inside():
    """Code inside the region uses the reentrant stock checkpoint."""

    class B(Block):
        def forward(self, x):
            return checkpoint(self.mlp, x.tanh(), use_reentrant=True).tanh()

    return Case(Model(B(nn.Dropout(0.5))), (batch(),))
