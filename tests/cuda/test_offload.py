"""Plans that offload give the plain model's gradients, and their copies race with nothing."""

import copy

import pytest
import torch
from transformers.models.llama import modeling_llama

import fxstruct
from fxstruct._runtime.rates import LinkWatch
from fxstruct._tape import offload, pinned
from tests.conftest import IS_SIMULATED
from tests.helpers import assert_same_training, errors_against, llama, peak, twins

pytestmark = pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")


def with_compiled_blocks(model, budget):
    for layer in model.model.layers:
        layer.compile(backend="fxstruct", options={"compiler": "eager"})
    return fxstruct.limit(model, budget, offload=True)


ENTRIES = {
    "regions": lambda model, budget: fxstruct.mark(model, offload=True, keep="matmul"),
    "limit": lambda model, budget: fxstruct.limit(model, budget, offload=True),
    "min": lambda model, budget: fxstruct.limit(model, "min", offload=True),
    "compiled blocks": with_compiled_blocks,
    "compile=True": lambda model, budget: fxstruct.limit(model, budget, offload=True, compile=True),
}


@pytest.fixture
def copies(monkeypatch):
    """The copies to the host so far, over a link so fast that even a small model offloads."""
    monkeypatch.setattr(LinkWatch, "_reading", lambda watch: 1e12)
    made, start = [], offload.HostCopy.__init__
    monkeypatch.setattr(offload.HostCopy, "__init__", lambda *args: made.append(1) or start(*args))
    # Transformers reads the positions to learn that no mask is needed, and not every test has values.
    monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda positions: None)
    return made


def offloading(entry):
    """A small Llama with half the memory that it needs, its plain twin, and a batch."""
    model, plain = twins(llama(4, hidden_size=128, intermediate_size=256, use_cache=False).cuda())
    ids = torch.randint(64, (16, 64), device="cuda")
    batch = {"input_ids": ids, "labels": ids}
    whole = min(peak(plain, plain, device="cuda", **batch) for _ in range(2))  # the first takes workspaces
    return ENTRIES[entry](model, whole // 2), plain, batch


def check_values(entry, copies):
    model, plain, batch = offloading(entry)
    for _ in range(3):
        copies.clear()
        assert_same_training(model, model, plain, tolerance=1e-3, **batch)
    assert len(copies) >= 3, "the last step offloads next to nothing"


def races_in(entry, copies):
    from tests.cuda.sanitizer import finding_races  # it needs CUDA's driver

    model, _, batch = offloading(entry)
    with finding_races() as races:
        for _ in range(3):
            copies.clear()
            model(**batch).loss.backward()
            model.zero_grad()
    assert len(copies) >= 3, "the last step offloads next to nothing"
    return races


@pytest.mark.cuda
@pytest.mark.parametrize(
    "entry", [pytest.param(e, marks=pytest.mark.real_gpu) if e == "compile=True" else e for e in ENTRIES]
)
def test_offloading_gives_the_plain_gradients(entry, copies):
    check_values(entry, copies)


@pytest.mark.cuda
@pytest.mark.real_gpu
@pytest.mark.xdist_group("large")  # each takes 19 GiB, so they take turns
@pytest.mark.parametrize("share", [0.5, 0.15])
@pytest.mark.parametrize("kernels", ["eager", "liger", "compiled", "backend"])
def test_copies_that_lag_leave_bfloat16_gradients_as_close_to_float32(kernels, share, copies, monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "use_cache": False}
    with torch.device("cuda"):
        exact, ids = llama(8, 16384, **sizes).bfloat16().float(), torch.randint(16384, (8, 2048))
    model, plain = twins(copy.deepcopy(exact).bfloat16())
    errors = errors_against(exact, ids)
    budget = int(share * peak(plain, plain, device="cuda", input_ids=ids, labels=ids))
    if kernels == "liger":
        liger = pytest.importorskip("liger_kernel.transformers")
        for name, value in vars(modeling_llama).items():  # Liger patches the module too
            monkeypatch.setitem(vars(modeling_llama), name, value)
        for each in (model, plain):
            liger.apply_liger_kernel_to_llama(model=each)
    allowed = 2 * errors(plain)
    if kernels == "backend":
        model = torch.compile(model, backend="fxstruct", options={"budget": budget, "offload": True})
    else:
        fxstruct.limit(model, budget, offload=True, compile=kernels == "compiled")
    for _ in range(4):
        copies.clear()
        assert (errors(model) / allowed).max() <= 1
    assert len(copies) >= 3, "the last step offloads next to nothing"
    assert peak(model, model, device="cuda", input_ids=ids, labels=ids) <= budget


@pytest.mark.cuda_memory
@pytest.mark.parametrize("entry", ["regions", "limit", "min", "compiled blocks"])
def test_the_sanitizer_finds_no_race(entry, copies):
    assert [str(race) for race in races_in(entry, copies)] == []


class NeverWaits(torch.cuda.Stream):
    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass


def computation_does_not_wait(monkeypatch):
    now = torch.cuda.current_stream()
    same = NeverWaits(stream_id=now.stream_id, device_index=now.device_index, device_type=now.device_type)
    monkeypatch.setattr(offload.Link, "computing", lambda link: same)


def copies_do_not_wait(monkeypatch):
    monkeypatch.setattr(offload.link_to(torch.device("cuda", 0)), "side", NeverWaits())


def memory_is_freed_without_waiting(monkeypatch):
    monkeypatch.setattr(offload.HostCopy, "let_go", lambda copy: setattr(copy, "_leaving", None))


@pytest.mark.cuda_memory
@pytest.mark.parametrize("remove_a_wait", [computation_does_not_wait, copies_do_not_wait])
def test_the_sanitizer_finds_a_missing_wait(remove_a_wait, copies, monkeypatch):
    remove_a_wait(monkeypatch)
    assert races_in("limit", copies)


@pytest.mark.cuda
@pytest.mark.skipif(not IS_SIMULATED, reason="a real copy may happen to finish in time")
@pytest.mark.parametrize("remove_a_wait", [computation_does_not_wait, memory_is_freed_without_waiting])
def test_a_missing_wait_gives_wrong_gradients(remove_a_wait, copies, monkeypatch):
    remove_a_wait(monkeypatch)
    with pytest.raises(AssertionError, match="not close"):
        check_values("limit", copies)


@pytest.mark.cuda_memory
def test_pinned_blocks_that_earlier_work_left_do_not_add_to_the_size(copies):
    size, (model, _, batch) = 2 * pinned.SLAB, offloading("min")
    fxstruct.limit(model, "min", offload=size)
    garbage = [torch.empty(8 * size, dtype=torch.uint8, pin_memory=True)]
    garbage.append(garbage)
    del garbage
    model(**batch).loss.backward()
    assert copies and torch.cuda.host_memory_stats()["allocated_bytes.current"] <= size
