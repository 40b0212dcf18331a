"""A deferred tensor in each argument position of everything that torch can override, against a real one.

python -m tests.deferred.sweep        # all of it, or with a number every so many functions
"""

import contextlib
import itertools
import re
import sys
import warnings
from collections import Counter, defaultdict

import torch
from torch.overrides import get_overridable_functions, resolve_name
from torch.utils import _pytree as pytree

import fxstruct
from fxstruct._tiling.deferred import DeferredTensor, deferring
from fxstruct._tiling.function import EagerLauncher
from tests.sweeps import UNDEFINED, is_real, operator_calls

# Their results are addresses, counters or views that a wrapper does not share with the plain tensor.
UNCOMPARED = {"data_ptr", "const_data_ptr", "_cdata", "__hash__", "_base", "_is_view", "_version", "new"}
UNCOMPARED |= UNDEFINED | {"__dir__", "resize", "resize_as"}


def made(tensor, as_view):
    """Return `tensor` again from a product that widens, as a tensor of its own or as a narrow view."""
    wide = tensor.reshape(-1, 1) @ torch.ones(1, 4 if as_view else 1, dtype=tensor.dtype)
    return wide[:, 1].view(tensor.shape) if as_view else wide.view(tensor.shape).clone()


def observe(function, sample, position, form, defers):
    """Return what a call gives, with the tensor at `position` made by a chain."""
    as_view, in_forward = form
    leaves, spec = pytree.tree_flatten(sample)
    inputs = [
        leaf.detach().clone().requires_grad_(leaf.requires_grad) if is_real(leaf) else leaf for leaf in leaves
    ]
    operands = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in inputs]
    torch.default_generator.manual_seed(0)
    with contextlib.ExitStack() as forward:
        if defers:
            forward.enter_context(deferring(4 * inputs[position].nbytes if as_view else 1, EagerLauncher(2)))
        operand = operands[position] = made(inputs[position], as_view)
        assert isinstance(operand, DeferredTensor) == defers
        if not in_forward:
            forward.close()
        args, kwargs = pytree.tree_unflatten(operands, spec)
        results = pytree.tree_leaves(function(*args, **kwargs))
    tensors = [t for t in (*results, operand) if isinstance(t, torch.Tensor)]
    facts = [(t.shape, t.dtype, t.layout, t.requires_grad, t.is_leaf, t is operand) for t in tensors]
    facts += [
        r if isinstance(r, (int, str, torch.dtype, torch.device)) else type(r).__name__
        for r in results
        if not isinstance(r, (torch.Tensor, float))
    ]
    dense = [t for t in tensors if t.layout is torch.strided and not t.is_quantized and not t.is_meta]
    scores = [t.nan_to_num(0, 0, 0).clamp(-8, 8).sin().sum() for t in dense if t.is_floating_point()]
    trained, gradients = [t for t in inputs if is_real(t) and t.requires_grad], ()
    if trained and (roots := [score for score in scores if score.requires_grad]):
        gradients = torch.autograd.grad(roots, trained, materialize_grads=True)
    memory = operand.untyped_storage().data_ptr()
    facts += [t.untyped_storage().data_ptr() == memory for t in dense]
    values = [*scores, *gradients, *(r for r in results if isinstance(r, float)), *dense]
    return str(facts), [v.detach() if isinstance(v, torch.Tensor) else v for v in values]


def attempt(*call):
    try:
        return observe(*call)
    except Exception as error:
        return error


def agree(expected, actual):
    try:
        torch.testing.assert_close(actual[1], expected[1], rtol=1e-3, atol=1e-4, equal_nan=True)
    except AssertionError:
        return False
    return expected[0] == actual[0]


def ignores_strides(function, sample, position, form):
    """Whether torch's kernel is itself wrong on a real view, and the deferred view gives the right values."""
    view, deferred = (attempt(function, sample, position, form, defers) for defers in (False, True))
    dense = attempt(function, sample, position, (False, form[1]), False)
    if not form[0] or isinstance(dense, Exception) or isinstance(deferred, Exception):
        return False
    is_wrong = isinstance(view, Exception) or not agree((None, dense[1]), (None, view[1]))
    return is_wrong and agree(dense, deferred)


def check(*call):
    """Return how one call went."""
    outcome = compare(*call)
    return (
        "is right where torch needs a dense tensor"
        if outcome.isupper() and ignores_strides(*call)
        else outcome
    )


def compare(*call):
    expected, actual = attempt(*call, False), attempt(*call, True)
    if isinstance(expected, Exception):
        if isinstance(actual, Exception):
            return (
                "raises as with a real tensor" if isinstance(actual, type(expected)) else "RAISES OTHERWISE"
            )
        return (
            "goes on where autograd refuses"
            if re.search("inplace|derivative for", str(expected))
            else "MISSES AN ERROR"
        )
    if isinstance(actual, Exception):
        return "refused" if isinstance(actual, fxstruct.Error) else "CRASHES"
    if agree(expected, actual):
        return "same"
    return "DIFFERS" if agree(expected, attempt(*call, False)) else "differs from itself with a real tensor"


def guessed_calls(function):
    """Yield the argument lists of a table that `function` takes, and one that it does not."""
    a, b, c = (torch.rand(4, 4).add(torch.eye(4)).div(2).requires_grad_() for _ in range(3))
    index, mask, row = torch.tensor([2, 0, 1, 1]), a > 0.3, torch.rand(4, requires_grad=True)
    tails = [(), (b,), (b, c), (1,), (0, 1), (0.5,), ((2, 8),), (index,), (mask,), (mask, b), (0, index)]
    tails += [(0, index, b), (row,), (torch.float64,), (mask, 0.5), (index, b)]
    samples = [(a, *tail) for tail in tails] + [
        (a.detach(),),
        ([a, b],),
        (index, a),
        (mask, a, b),
        (row[:1],),
    ]
    taken, refused = [], []
    for args in samples:
        position = next(i for i, leaf in enumerate(pytree.tree_leaves(args)) if is_real(leaf))
        failed = isinstance(attempt(function, (args, {}), position, (False, False), False), Exception)
        (refused if failed else taken).append((function, (args, {})))
    return taken[:4] + refused[:1]


def overridable():
    for function in dict.fromkeys(itertools.chain(*get_overridable_functions().values())):
        name = resolve_name(function) or str(function)
        if UNCOMPARED.isdisjoint(name.split(".")):
            yield name, lambda function=function: guessed_calls(function)


def tabled():
    """Torch's own table of operators, which has real arguments for those that cannot be guessed."""
    with torch.random.fork_rng(devices=[]):
        from torch.testing._internal.common_methods_invocations import op_db
    return [(info.full_name, lambda info=info: operator_calls(info, 2)) for info in op_db]


def sweep(functions):
    """For each outcome, the functions that had it, with the number of calls."""
    outcomes, forms = defaultdict(Counter), list(itertools.product([False, True], repeat=2))
    with warnings.catch_warnings(action="ignore"):
        for name, calls in functions:
            torch.default_generator.manual_seed(0)
            for function, sample in list(calls()):
                for position, leaf in enumerate(pytree.tree_leaves(sample)):
                    for form in forms if is_real(leaf) and leaf.numel() else ():
                        if form[0] or leaf.numel() > 1:  # or else nothing widens
                            outcomes[check(function, sample, position, form)][name] += 1
    return outcomes


def failures(outcomes):
    return {outcome: names for outcome, names in outcomes.items() if outcome.isupper()}


if __name__ == "__main__":
    found = sweep([*overridable(), *tabled()][:: int((*sys.argv[1:], 1)[0])])
    for outcome, names in sorted(found.items()):
        listed = "" if outcome.startswith(("same", "raises")) else ": " + " ".join(names)
        print(f"{names.total()} calls of {len(names)}: {outcome}{listed}")
    sys.exit(bool(failures(found)))
