"""Torch's own tables of operators and modules, through each entry point, against the plain result.

python -m tests.sweeps region limit backend            # every operator and module
python -m tests.sweeps region --every 10 --samples 1   # a tenth of them
"""

import argparse
import copy
import gc
import itertools
import warnings
from collections import Counter, defaultdict

import torch
from torch import nn
from torch.utils import _pytree as pytree

import fxstruct


def limited(model):
    return fxstruct.limit(model, "min")


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend=fxstruct.backend(budget="min", compiler="eager"))


ENTRIES = {"region": fxstruct.region, "limit": limited, "backend": compiled}
STEPS = {"region": 1, "limit": 2, "backend": 1}  # a limit plans its second step from its first
# Their results are whatever the memory held.
UNDEFINED = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
    "resize_",
    "resize_as_",
}


def is_real(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.layout is torch.strided


class Between(nn.Module):
    """The call under test, with recomputed tensors before it, and saved ones made from its results."""

    def __init__(self, call):
        super().__init__()
        self.call, self.gain = call, nn.Parameter(torch.ones(()))

    def forward(self, args, kwargs):
        args, kwargs = pytree.tree_map(lambda leaf: leaf.clone() if is_real(leaf) else leaf, (args, kwargs))
        loss, values = self.gain * 0, []
        for result in pytree.tree_leaves(self.call(*args, **kwargs)):
            if isinstance(result, torch.Tensor) and result.layout is torch.strided:
                real = (result.real + result.imag if result.is_complex() else result).float()
                loss = loss + (real.nan_to_num(0, 0, 0).clamp(-8, 8) * self.gain).sin().sum()
                values.append(result.detach().clone())
        return loss, values


def observe(model, run, sample, steps):
    seen = []
    for _ in range(steps):
        torch.manual_seed(0)
        inputs = pytree.tree_map(
            lambda leaf: leaf.detach().clone().requires_grad_(leaf.requires_grad) if is_real(leaf) else leaf,
            sample,
        )
        model.zero_grad()
        loss, values = run(*inputs)
        loss.backward()
        leaves = [leaf for leaf in (*pytree.tree_leaves(inputs), *model.parameters()) if is_real(leaf)]
        gradients = [torch.zeros_like(t) if t.grad is None else t.grad.to_dense() for t in leaves]
        seen.append([values, gradients, [buffer.clone() for buffer in model.buffers()]])
    return seen


def agree(expected, actual):
    try:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    except AssertionError:
        return False
    return True


def check(call, sample, entry):
    """How one call went: "same", "DIFFERS", or what was raised or warned."""
    original, steps = Between(call), STEPS[entry]

    def attempt(prepare):
        model = copy.deepcopy(original) if isinstance(call, nn.Module) else Between(call)
        return observe(model, prepare(model), sample, steps)

    def compiled_alone(model):
        torch.compiler.reset()
        return torch.compile(model, backend="aot_eager_decomp_partition")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        try:
            expected = attempt(lambda model: model)
        except Exception:
            return "fails in the plain model"
        warnings.simplefilter("always", fxstruct.MemoryUseWarning)
        try:
            actual = attempt(ENTRIES[entry])
            outcome = "same" if agree(expected, actual) else "DIFFERS"
        except Exception as error:
            actual, outcome = (
                None,
                f"{'raises' if isinstance(error, fxstruct.Error) else 'CRASHES'} {error!r:.90}",
            )
        if outcome != "same" and entry == "backend":
            try:
                if not agree(expected, alone := attempt(compiled_alone)) and actual and agree(alone, actual):
                    return "differs as torch.compile does alone"
            except Exception:
                return "fails under torch.compile alone"
        if outcome == "DIFFERS" and not agree(expected, attempt(lambda model: model)):
            return "differs from itself in the plain model"
    return f"same, and warns: {str(caught[0].message)[10:100]}" if caught and outcome == "same" else outcome


def some(samples, count):
    """Up to `count` samples, spread over the first hundred."""
    found = list(itertools.islice(samples, 100))
    return found[len(found) // (2 * count) :: max(1, len(found) // count)][:count]


def operator_calls(info, count):
    if info.name in UNDEFINED or torch.float32 not in info.supported_dtypes("cpu"):
        return
    differentiable = info.supports_autograd and torch.float32 in info.supported_backward_dtypes("cpu")
    for sample in some(info.sample_inputs("cpu", torch.float32, requires_grad=differentiable), count):
        for function in filter(None, (info.op, info.inplace_variant)):
            yield function, ((sample.input, *sample.args), sample.kwargs)


def module_calls(info, count):
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=True, training=True
    )
    for sample in some((sample for sample in samples if sample.forward_input), count):
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        yield module, (sample.forward_input.args, sample.forward_input.kwargs)


def sweep(entry, every=1, start=0, samples=3):
    """For each outcome, the operators and modules that had it, with the number of calls."""
    with torch.random.fork_rng(devices=[]):  # importing them seeds the generators
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db

    tables = [(info, operator_calls) for info in op_db] + [(info, module_calls) for info in module_db]
    outcomes = defaultdict(Counter)
    for info, calls in tables[start::every]:
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            found = list(calls(info, samples))
        for call, sample in found:
            outcomes[check(call, sample, entry)][getattr(info, "full_name", info.name)] += 1
    return outcomes


def failures(outcomes):
    return {
        outcome: names for outcome, names in outcomes.items() if outcome.startswith(("DIFFERS", "CRASHES"))
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="+", choices=ENTRIES)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--samples", type=int, default=3)
    options, failed = parser.parse_args(), False
    gc.set_threshold(100_000)  # the tables are millions of objects
    for entry in options.entries:
        outcomes = sweep(entry, options.every, options.start, options.samples)
        for outcome, names in sorted(outcomes.items()):
            listed = "" if outcome in ("same", "fails in the plain model") else ": " + " ".join(names)
            print(f"{entry}: {names.total()} calls of {len(names)}: {outcome}{listed}", flush=True)
        failed |= bool(failures(outcomes))
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
