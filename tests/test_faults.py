"""Failures, threads and leaks."""

import contextlib
import gc
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxstruct
from fxstruct._compile import graph
from tests.helpers import Layer, Stack, assert_same_training, rows, stateful_layer, step, twins

_fault = queue.SimpleQueue()  # a trace would watch a dict, and put back what was taken from it


@torch.library.custom_op(
    "fxstruct_tests::fragile", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def fragile(x: torch.Tensor) -> torch.Tensor:
    if not _fault.empty():
        torch.rand(1)
        raise _fault.get()
    return x * 2


fragile.register_fake(torch.empty_like)
fragile.register_autograd(lambda ctx, grad: grad * 2)


class Fragile(nn.Module):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return fragile(x)


ENTRIES = {
    "region": lambda model: model,
    "backend": lambda model: torch.compile(model, backend=fxstruct.backend(compiler="eager", budget="1GiB")),
    "transform": lambda model: fxstruct.transform(model, (rows(8),)),
}
ERRORS = [ValueError, KeyboardInterrupt]


def process_state():
    return (
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(False),
        torch._C._autograd._saved_tensors_hooks_disable,
        "apply" in vars(torch.autograd.function._SingleLevelFunction),
        "as_subclass" in vars(torch.Tensor),
        len(torch.nn.modules.module._global_forward_hooks),
        torch.is_grad_enabled(),
        (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()),
        torch.compiler.is_compiling(),
        torch._functorch.config.enable_autograd_cache,
    )


def fragile_twins():
    model, plain = twins(Stack(2, lambda: Layer(nn.Dropout(0.5), Fragile())))
    return fxstruct.mark(model), plain


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_failed_forward_leaves_nothing_behind(entry, error):
    model, plain = fragile_twins()
    run, before = ENTRIES[entry](model), process_state()
    _fault.put(error)
    with pytest.raises(error):
        run(rows(8))
    assert process_state() == before
    assert_same_training(model, run, plain, rows(8))


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("entry", ["region", "transform"])
def test_a_failed_replay_leaves_nothing_behind(entry, error):
    model, plain = fragile_twins()
    run = ENTRIES[entry](model)
    loss = run(rows(8)).loss
    before, random = process_state(), torch.get_rng_state()
    _fault.put(error)
    with pytest.raises(error):
        loss.backward()
    assert process_state() == before and torch.equal(random, torch.get_rng_state())
    assert_same_training(model, run, plain, rows(8))


@pytest.mark.parametrize("error", ERRORS)
def test_a_failed_trace_or_compile_leaves_nothing_behind(error, monkeypatch):
    model, plain = fragile_twins()
    x = rows(8)
    before, random = process_state(), torch.get_rng_state()
    _fault.put(error)
    with pytest.raises(error):
        fxstruct.transform(model, (x,))
    run = ENTRIES["backend"](model)

    def fail(*args):
        raise error

    with monkeypatch.context() as patch, pytest.raises((error, torch._dynamo.exc.BackendCompilerFailed)):
        patch.setattr(graph, "into_submodules", fail)
        run(x)
    assert process_state() == before and torch.equal(random, torch.get_rng_state())
    assert_same_training(model, run, plain, x)


@pytest.mark.parametrize("entry", ENTRIES)
def test_two_threads_train_two_models(entry):
    pairs = [twins(Stack(3)) for _ in range(2)]
    runs = [ENTRIES[entry](fxstruct.mark(model)) for model, _ in pairs]
    inputs, barrier, before = [rows(8), rows(8)], threading.Barrier(2), process_state()
    for run, (model, _) in zip(runs, pairs, strict=True):  # Dynamo itself compiles one thread at a time
        step(run, rows(8))
        model.zero_grad()

    def train(run, x):
        barrier.wait()
        for _ in range(30):
            run(x).loss.backward()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, runs, inputs))
        list(pool.map(train, [plain for _, plain in pairs], inputs))
    assert process_state() == before
    for model, plain in pairs:
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_threads_that_share_a_generator_replay_their_own_masks():
    def train(_):
        x = torch.ones(256, requires_grad=True)
        for _ in range(200):
            out = fxstruct.checkpoint(nn.functional.dropout, x)
            torch.rand(8)
            if not torch.equal(torch.autograd.grad(out.sum(), x)[0], out):
                return False
        return True

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(train, range(2)))


@contextlib.contextmanager
def no_garbage_collection():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@pytest.mark.parametrize("finish", [True, False], ids=["finished", "abandoned"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_step_frees_everything_without_the_collector(entry, finish):
    model = fxstruct.region(fxstruct.mark(Stack(2, stateful_layer)))
    run = ENTRIES[entry](model)
    step(run, rows(8))
    model.zero_grad()
    with no_garbage_collection(), torch.profiler.profile(profile_memory=True) as profile:
        x = rows(8)
        storage, output = weakref.ref(x.untyped_storage()), run(x)
        if finish:
            output.loss.backward()
            model.zero_grad()
        del x, output
        assert storage() is None
    assert sum(e.nbytes() for e in profile.profiler.kineto_results.events() if e.name() == "[memory]") == 0


@pytest.mark.parametrize("entry", ENTRIES)
def test_memory_is_flat_over_a_thousand_steps(entry):
    model = fxstruct.mark(Stack(1, stateful_layer))
    run, x = ENTRIES[entry](model), rows(8)

    def objects_after(steps):
        for _ in range(steps):
            run(x).loss.backward()
        gc.collect()
        return len(gc.get_objects())

    early = objects_after(20)
    assert objects_after(1000) - early < 100
