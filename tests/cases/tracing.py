"""Programs that are hard on tracers and compilers."""

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from tests.cases.harness import Case, Snapshot, case, loss_of, step, train
from tests.cases.models import DIM, HIDDEN, Block, Model, Pair, PairBlock, batch, gated


@case(untraceable=True)
def graph_break_in_region():
    """The graph breaks in the middle of the region."""

    class B(Block):
        def forward(self, x):
            h = self.mlp(x)
            torch._dynamo.graph_break()
            return Pair(self.mlp(h), h.sigmoid())

    return Case(Model(B(nn.Dropout(0.5)), gated), (batch(),))


@case(untraceable=True)
def data_dependent_branch():
    """The branch taken depends on a tensor value, and both branches are taken."""

    class B(Block):
        def forward(self, x, score):
            return self.mlp(x).tanh() if score.sum() > 0 else self.mlp(x.cos())

    class M(Model):
        def call_block(self, h, score):
            return self.block(h, score)

    def drive(run, model, args, kwargs):
        x, score = args
        return [step(run, model, (x, sign * score), kwargs) for sign in (1, -1)]

    return Case(M(B()), (batch(), torch.ones(1)), drive=drive)


@case
def data_dependent_shape():
    """A mask routes a varying number of rows through the MLP."""

    class B(Block):
        def forward(self, x, mask):
            rows = mask.nonzero()[:, 0]
            return x.index_add(0, rows, self.mlp(x[rows]))

    class M(Model):
        def call_block(self, h, mask):
            return self.block(h, mask)

    def drive(run, model, args, kwargs):
        x, mask = args
        return [step(run, model, (x, routed), kwargs) for routed in (mask, ~mask)]

    return Case(M(B()), (batch(), torch.tensor([True, False, True, True])), drive=drive)


@case
def dynamic_batch_size():
    """The batch size changes between steps and the block computes with it."""

    class B(Block):
        def forward(self, x):
            return Pair(self.mlp(x) / x.shape[0], x.sigmoid())

    def drive(run, model, args, kwargs):
        return [step(run, model, (batch(rows, DIM),), kwargs) for rows in (4, 6, 1)]

    return Case(Model(B(), gated), (batch(),), drive=drive)


@case(untraceable=True)
def compiled_layer_recompiles():
    """A compiled function inside the region recompiles between forward and backward."""

    @torch.compile(backend="aot_eager")
    def squash(h):
        return (h.flatten().sin() * h.shape[0]).view(h.shape).tanh()

    class B(Block):
        def forward(self, x):
            return squash(self.mlp(x))

    def drive(run, model, args, kwargs):
        loss_of([run(batch(rows, DIM)) for rows in (4, 6)]).backward()

    return Case(Model(B()), (batch(),), drive=drive)


@case(untraceable=True)
def train_then_evaluate():
    """Training alternates with evaluation under no_grad and inference_mode."""

    def drive(run, model, args, kwargs):
        seen = []
        for context in (torch.no_grad, torch.inference_mode):
            seen.append(step(run, model.train(), args, kwargs))
            model.eval()
            with context():
                seen.append(Snapshot(out=run(*args)))
        return seen

    return Case(Model(Block(nn.Dropout(0.5), nn.LayerNorm(HIDDEN))), (batch(),), drive=drive)


@case
def still_exports():
    """torch.export accepts the model afterwards and keeps its NamedTuple output."""

    def drive(run, model, args, kwargs):
        return train(torch.export.export(model, args).module(), model, args, kwargs)

    return Case(Model(PairBlock(), gated), (batch(),), drive=drive)


@case
def still_symbolically_traces():
    """torch.fx.symbolic_trace accepts the model afterwards and keeps its NamedTuple output."""

    class M(Model):
        def forward(self, x):
            out = self.block(self.stem(x))
            return self.head(gated(out)), out

    def drive(run, model, args, kwargs):
        return train(torch.fx.symbolic_trace(model), model, args, kwargs)

    return Case(M(PairBlock()), (batch(),), drive=drive)


@case
def llama_model():
    """A whole Llama is one region: integer keyword inputs and a ModelOutput."""
    config = LlamaConfig(
        vocab_size=16, hidden_size=DIM, intermediate_size=HIDDEN, num_hidden_layers=1, num_attention_heads=2
    )

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = LlamaForCausalLM(config)

        def forward(self, tokens):
            out = self.block(input_ids=tokens, labels=tokens, use_cache=False)
            return out.loss + out.logits.mean(), out

    return Case(M(), (torch.randint(16, (2, 5)),))
