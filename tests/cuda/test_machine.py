"""A limit on other cards, links and hosts, by the null runtime's modelled clock."""

import ctypes
import gc
import importlib
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import fxstruct
from fxstruct._planner import search
from fxstruct._runtime.installed import limiter_of
from tests.conftest import IS_SIMULATED

GIB = 2**30
pytestmark = [
    pytest.mark.cuda_memory,
    pytest.mark.skipif(not IS_SIMULATED, reason="it sets the rates of the modelled clock"),
    pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning"),
]


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4096, 16384), nn.GELU(), nn.Linear(16384, 4096))

    def forward(self, x):
        return x + super().forward(x)


def limited(budget="5GiB", **options):
    """Its plain step takes 10 GiB."""
    with torch.device("meta"):
        model = nn.Sequential(*(Block() for _ in range(8))).requires_grad_(False)
    return fxstruct.limit(model.bfloat16().to_empty(device="cuda"), budget, defer=False, **options)


def batch():
    return torch.empty(32768, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)


def train(model, steps=1):
    for _ in range(steps):
        model(batch()).sum().backward()
    return fxstruct.plan_of(model)


def pinned():
    return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)


def set_link(rate):
    importlib.import_module("null_kernels").counter("null_link_rate", ctypes.c_double).value = rate


@pytest.fixture(autouse=True)
def nothing_left_over(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    gc.collect()
    torch.cuda.synchronize()
    torch._C._host_emptyCache()


@pytest.fixture
def card():
    clock = importlib.import_module("null_clock")
    with clock.running(clock.RTX4090) as card:
        yield card


def settled(card, model, steps=4):
    """The modelled seconds of the last of some steps."""
    return [card.seconds(lambda: train(model)) for _ in range(steps)][-1]


def test_the_plan_gives_the_rates_that_were_measured(card):
    rates = train(limited(offload="16GiB"), 2).rates
    assert "155 TFLOP/s in 16 bits" in rates and rates.endswith("link 24.0 GB/s: as measured")


@pytest.mark.parametrize(("link", "most"), [(2.4e10, 0.9), (6e9, 1.005), (1e9, 1.005)])
def test_offloading_is_never_slower_than_leaving_it_off(card, link, most):
    set_link(link)
    assert settled(card, limited(offload="16GiB")) <= most * settled(card, limited())


def test_the_plan_follows_a_link_that_neighbours_take_and_give_back(card):
    without, model = settled(card, limited()), limited(offload="16GiB")
    fast = settled(card, model)
    set_link(5e8)
    assert settled(card, model, 2) <= 1.005 * without
    set_link(2.4e10)
    assert settled(card, model) == pytest.approx(fast, rel=0.01) and fast < 0.9 * without


def test_with_no_clock_the_link_is_taken_to_be_slow():
    assert "link 3.0 GB/s: as assumed" in train(limited(offload="16GiB"), 3).rates


def test_a_restart_on_nearly_the_same_rates_does_not_search(card, monkeypatch):
    first = train(limited(offload="16GiB"), 2)
    set_link(2.3e10)
    card.rates = card.rates._replace(half=1.6e14)
    monkeypatch.delattr(search, "plan")
    assert train(limited(offload="16GiB"), 2).host_bytes == first.host_bytes > 0


def test_explain_says_where_its_rates_are_from(card):
    def explained(**rates):
        return fxstruct.explain(model, (batch(),), budget="5GiB", offload="16GiB", defer=False, rates=rates)

    model = limited(offload="16GiB")
    assert "as assumed" in str(explained())
    train(model, 2)
    measured, given = explained(), explained(link=1e8)
    assert "link 24.0 GB/s: as last measured" in str(measured) and "link as given" in str(given)
    assert given.host_bytes < measured.host_bytes
    with pytest.raises(fxstruct.OptionError, match="half_flops"):
        explained(pcie=1e9)


def test_the_cap_holds_while_the_host_runs_ahead(card):
    model, seen = limited(offload="4GiB"), []
    model[-1].register_forward_hook(lambda *_: seen.append(pinned()))
    assert 3 * GIB < train(model, 6).host_bytes <= max(seen) <= 4 * GIB


def test_a_first_step_with_room_to_spare_offloads_nothing(card):
    assert train(limited("40GiB", offload="16GiB")).host_bytes == 0 and pinned() < GIB / 8


def test_a_step_that_fits_leaves_nothing_pinned(card):
    model = limited("12GiB", offload="16GiB")
    train(model)
    assert pinned() > GIB
    assert train(model).host_bytes == pinned() == 0


@pytest.mark.parametrize("granted", [0, GIB, 3 * GIB], ids=["at once", "while profiling", "for the plan"])
def test_a_step_recomputes_if_pinning_is_refused(card, granted, monkeypatch):
    def empty(*args, allocate=torch.empty, **kwargs):
        if kwargs.get("pin_memory") and pinned() >= granted:
            raise torch.AcceleratorError("CUDA error: out of memory")
        return allocate(*args, **kwargs)

    monkeypatch.setattr(torch, "empty", empty)
    plan = train(limited("6GiB", offload="16GiB"), 3)
    assert plan.host_bytes <= granted and plan.measured_peak_bytes <= 6 * GIB


@pytest.mark.parametrize("resets_statistics", [False, True])
@pytest.mark.filterwarnings("ignore::fxstruct.MemoryUseWarning")
def test_what_a_search_for_kernels_took_once_is_not_planned_for(resets_statistics):
    def searching(op, launch, args, kwargs):
        if op is torch.ops.aten.gelu_backward.default and not searched:
            searched.append(torch.empty(8 * GIB, dtype=torch.uint8, device="cuda").nbytes)
        return launch()

    model, searched = limited("12GiB"), []
    with importlib.import_module("null_kernels").standing_in(searching):
        for _ in range(4):
            if resets_statistics:
                torch.cuda.reset_peak_memory_stats()
            plan = train(model)
    assert searched and not plan.work.recomputed and not plan.is_profiling


FIRST_STEPS = """
import torch, fxstruct
layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
model = fxstruct.limit(torch.nn.TransformerEncoder(layer, 4).cuda(), "48MiB")
for _ in range(2):
    model(torch.empty(8, 128, 128, device="cuda")).sum().backward()
gaps = fxstruct._runtime.device_memory.fragmented_bytes(1, 0, False)
print(fxstruct.plan_of(model).measured_peak_bytes, gaps)
"""


@pytest.mark.parametrize("is_ignored", [False, True])
def test_a_new_process_does_not_count_workspaces_and_asks_for_its_kind_of_segments(is_ignored):
    settings = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    settings |= {"PYTORCH_CUDA_ALLOC_CONF": "garbage_collection_threshold:0.99"} if is_ignored else {}
    command = [sys.executable, "-c", FIRST_STEPS]
    ran = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=True)
    peak, fragments = map(int, ran.stdout.split())
    assert "MemoryUseWarning" not in ran.stderr and peak <= 48 * 2**20 and bool(fragments) == is_ignored


def test_inductor_times_no_kernel_in_a_first_step(tmp_path):
    """It would take 50 MiB, the size of the L2 cache. Only a process that builds the kernels shows that."""
    command = [sys.executable, "-c", FIRST_STEPS.replace('"48MiB"', '"48MiB", compile=True')]
    settings = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    ran = subprocess.run(command, env=settings, capture_output=True, text=True, check=True)
    assert "MemoryUseWarning" not in ran.stderr and int(ran.stdout.split()[0]) <= 48 * 2**20


class Gated(nn.Linear):
    def forward(self, x, gate):
        return super().forward(x).tanh() * gate


def test_a_compiled_backward_gets_no_misaligned_input():
    class Model(nn.ModuleList):
        def forward(self, x, gates):
            return self[1](self[0](x, gates[:64]), gates[1:])

    def launch(names, args, kwargs):
        offsets.extend(arg.data_ptr() % 16 for arg in args if isinstance(arg, torch.Tensor))

    model, offsets = Model([Gated(64, 64), Gated(64, 64)]).cuda(), []
    with importlib.import_module("null_clock").unbuilt(launch):
        x, gates = torch.empty(256, 64, device="cuda", requires_grad=True), torch.empty(65, device="cuda")
        loss = fxstruct.limit(model, "1GiB", compile=True)(2 * x, gates).sum()
        offsets.clear()
        loss.backward()
    assert set(offsets) == {0}


def test_sizes_that_vary_pin_more_only_once_it_has_paid(card):
    model, planned = limited(offload="16GiB"), []
    for step in range(80):
        model(batch()[: 32768 - 16 * step]).sum().backward()
        planned.append(fxstruct.plan_of(model).host_bytes)
    assert planned[0] > 0 and planned[2] < 0.7 * planned[-1]


@pytest.mark.filterwarnings("ignore::fxstruct.MemoryUseWarning")
def test_a_backward_on_a_full_card_gives_its_prefetches_back(card):
    model = limited("8GiB", offload="16GiB")
    full, taken = train(model, 3), []
    assert full.host_bytes

    def fill_the_card(gradient):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / (80 * GIB))
        taken.append(torch.cuda.memory_stats()["num_ooms"])
        gradient.repeat(4, 1)
        torch.cuda.set_per_process_memory_fraction(1.0)

    model[2].register_forward_hook(lambda block, args, output: output.register_hook(fill_the_card) and None)
    torch.cuda.set_per_process_memory_fraction(0.5)
    with pytest.raises(torch.OutOfMemoryError):  # the allocator empties its cache first
        torch.empty(50 * GIB, dtype=torch.uint8, device="cuda")
    try:
        train(model)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > taken[0]


def test_what_a_failed_step_left_in_a_cycle_is_not_taken_for_weights():
    model, garbage = limited(None, total="12GiB"), [batch().repeat(16, 1)]
    garbage.append(garbage)
    gc.collect()  # which makes it old, so that only a full collection finds it
    del garbage
    assert train(model).resident.weights < 3 * GIB


@pytest.mark.filterwarnings("ignore::fxstruct.MemoryUseWarning")
def test_a_full_card_keeps_room_for_weights_that_each_step_allocates_anew():
    def reserve(casts):
        model = limited(None).to(torch.float16 if casts else torch.bfloat16)
        for block in model if casts else ():
            block.register_forward_pre_hook(lambda block, args: block.bfloat16() and None)
            block.register_forward_hook(lambda block, args, output: block.half() and None)
        train(model, 2)
        plan = limiter_of(model).runtime.latest.cached_plan
        return plan.needs - plan.peak

    torch.cuda.set_per_process_memory_fraction(14 / 80)
    try:
        assert reserve(casts=True) > reserve(casts=False) + GIB / 4
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
