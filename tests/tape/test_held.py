"""What a region starts from: the user's tensors keep no trace, and a later write is undone or noticed."""

import copy
import functools
import gc
import warnings

import pytest
import torch
import torch.utils.checkpoint as stock
from torch import nn
from torch.ao import quantization

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._tape import held
from tests.helpers import Stack, peak, rows, twins

MIB = 2**20


def plain(function, *args):
    return function(*args)


def assert_same_gradient(program, shape=(64, 64), **tolerance):
    """`program(call, x)` gives one gradient, whether `call` makes a region or not."""
    gradients = []
    for call in (plain, fxstruct.checkpoint):
        torch.manual_seed(0)
        x = torch.randn(shape, requires_grad=True)
        gradients.append(torch.autograd.grad(program(call, x).sum(), x)[0])
    torch.testing.assert_close(*gradients, **tolerance)


def test_no_mark_outlives_forward_and_nothing_moves():
    model, x = fxstruct.mark(Stack(2)), rows().requires_grad_() * 2
    given = [x, *model.parameters()]
    addresses, seen = [tensor.data_ptr() for tensor in given], []
    model.layers[0].up.register_forward_hook(
        lambda module, *_: seen.append(torch._C._is_cow_tensor(module.weight))
    )
    output = model(x)
    assert seen == [False] and not any(map(torch._C._is_cow_tensor, [*given, *output]))
    assert [tensor.data_ptr() for tensor in given] == addresses


def test_tensors_can_be_resized_inside_a_region_and_after_it():
    def function(x):
        grown, freed = torch.mul(x.detach(), 2, out=torch.empty(0)), x.detach() + 1
        scaled = x * grown + freed
        freed.untyped_storage().resize_(0)
        return scaled.sin()

    assert_same_gradient(lambda call, x: call(function, x))
    weight, x = torch.ones(1, requires_grad=True), torch.ones(1)
    output = fxstruct.checkpoint(lambda x: (weight + x).sin(), x)
    assert x.resize_(8).fill_(2).sum() == 16
    output.backward()
    torch.testing.assert_close(weight.grad, torch.tensor([2.0]).cos())


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    marked, x = fxstruct.region(copy.deepcopy(model)), torch.randn(5, 4)
    for each in (model, marked, model, marked):
        each(x).square().sum().backward()
    torch.testing.assert_close(marked.state_dict(), model.state_dict())
    torch.testing.assert_close([p.grad for p in marked.parameters()], [p.grad for p in model.parameters()])


def test_a_logged_loss_holds_no_old_weights():
    def steps(model):
        log, optimizer = [], torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(10):
            log.append(model(rows(2)).loss)
            model(rows(2)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    model, unmarked = twins(Stack(4))
    ours, theirs = (peak_bytes(functools.partial(steps, m)) for m in (fxstruct.mark(model), unmarked))
    assert ours <= 1.2 * theirs


WRITES = {
    "slice": lambda queue, y: queue[:8].copy_(y),
    "index_put": lambda queue, y: queue.index_put_((torch.arange(8),), y),
    "index_add": lambda queue, y: queue.index_add_(0, torch.zeros(8, dtype=torch.int64), y),
    "scatter": lambda queue, y: queue.scatter_(0, torch.arange(8)[:, None].expand(8, 64), y),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_small_write_to_a_large_buffer_costs_a_small_copy(write):
    def program(call, x, queue):
        def function(x):
            y = (x + queue[torch.arange(8)]).sin()
            write(queue, y.detach())
            return y

        return call(function, call(function, x))

    queues = [torch.full((2**14, 64), 0.5) for _ in range(3)]
    fresh = iter(queues)
    assert_same_gradient(lambda call, x: program(call, x, next(fresh)), (8, 64))
    assert torch.equal(queues[0], queues[1]) and queues[0]._version == queues[1]._version
    x = torch.randn(8, 64, requires_grad=True)
    assert peak_bytes(lambda: program(fxstruct.checkpoint, x, queues[2]).sum().backward()) < MIB / 16


def test_large_inputs_may_be_overwritten_where_the_plain_model_allows_it():
    def program(call, x):
        hidden, bias = x * 2, torch.randn(64, 64)
        hidden += call(lambda h, bias: (h + bias).sin(), hidden, bias)
        bias.zero_()
        return call(lambda h: (h + 1).sin() + h.relu_(), hidden)

    assert_same_gradient(program)


def test_a_copy_of_an_input_is_shared_and_gone_when_backward_needs_the_room():
    def program(call):
        memory, hidden = x * 2, x
        for _ in range(6):
            hidden = call(lambda h, memory: (h + memory).sin().sin().sin(), hidden, memory)
        hidden.sum().backward()
        x.grad = None

    x = torch.randn(512, 512, requires_grad=True)
    calls = fxstruct.checkpoint, functools.partial(stock.checkpoint, use_reentrant=False)
    ours, theirs = (peak_bytes(functools.partial(program, call)) for call in calls)
    assert ours <= theirs


def test_a_buffer_too_large_to_copy_that_changes_before_backward_raises(monkeypatch):
    monkeypatch.setattr(held, "COPY_ALLOWANCE", 0)
    table, x = torch.randn(64, 64), torch.randn(64, 64, requires_grad=True)
    output = fxstruct.checkpoint(lambda x: (x + table).sin(), x)
    table.add_(1)
    with pytest.raises(fxstruct.ReplayError, match=r"shape \[64, 64\] that has been modified.*clone"):
        output.sum().backward()


@pytest.mark.parametrize("autocast", [False, True])
def test_a_marked_model_peaks_no_higher_than_with_stock_checkpointing(autocast):
    (model, peer), x = twins(Stack(4)), rows()
    for layer in peer.layers:
        layer.forward = functools.partial(stock.checkpoint, layer.forward, use_reentrant=False)
    ours, theirs = (
        peak(each, torch.autocast("cpu", enabled=autocast)(each), x) for each in (fxstruct.mark(model), peer)
    )
    assert ours <= theirs


def test_a_very_long_region_is_freed_without_recursion():
    def chain(x):
        for _ in range(30000):
            x = (x * 1.01).sin()
        return x

    output = fxstruct.checkpoint(chain, x := torch.randn(4, requires_grad=True))
    torch.testing.assert_close(output, chain(x.detach()))
    del output
    gc.collect()


def test_a_jagged_tensor_is_dropped():
    pieces = [torch.randn(length, 256) for length in (300, 212)]

    def run(call):
        x = torch.nested.nested_tensor(pieces, layout=torch.jagged, requires_grad=True)
        outputs = []
        taken = peak_bytes(lambda: outputs.append(call(lambda x: x.sin().sin().sin().sin().sin(), x)))
        outputs[0].values().sum().backward()
        return taken, x.grad.values()

    with warnings.catch_warnings():
        warnings.simplefilter("error", fxstruct.MemoryUseWarning)
        (theirs, expected), (ours, actual) = run(plain), run(fxstruct.checkpoint)
    torch.testing.assert_close(actual, expected)
    assert ours < 0.5 * theirs


def test_a_sparse_gradient_stays_sparse():
    table, ids = nn.Embedding(10**4, 8, sparse=True), torch.arange(16)
    calls = plain, fxstruct.checkpoint
    gradients = [
        torch.autograd.grad(call(lambda i: table(i).sin(), ids).sum(), table.weight) for call in calls
    ]
    torch.testing.assert_close(*gradients)


def test_a_tensors_bound_method():
    weight = torch.randn(4, 4, requires_grad=True)
    torch.testing.assert_close(fxstruct.region(weight.matmul)(weight), weight @ weight)


def test_a_loss_that_is_only_logged_holds_no_old_weights():
    def highest(model):
        x, log, optimizer = torch.randn(8, 256), [], torch.optim.SGD(model.parameters(), lr=0.01)

        def steps():
            for _ in range(10):
                log.append(model(x).mean())
                model(x).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()

        return peak_bytes(steps)

    model, plain = twins(nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)))
    assert highest(fxstruct.region(model)) <= 1.2 * highest(plain)


def test_a_replay_adds_in_place_where_nothing_else_needs_an_operand():
    def block(x):
        return (x @ first + x @ second).sum(-1).sin().sum()

    x, (first, second) = torch.randn(4, 256, 8, requires_grad=True), torch.randn(2, 8, 1024)
    loss = fxstruct.checkpoint(block, x)
    assert peak_bytes(loss.backward) < 2.5 * 4 * MIB  # the sum is no third tensor of 4 MiB
    torch.testing.assert_close(x.grad, torch.autograd.grad(block(x), x)[0])
