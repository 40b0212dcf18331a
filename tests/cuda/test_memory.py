"""Memory and control flow on CUDA. No test here reads a value, so the null runtime serves."""

import pytest
import torch

import fxstruct
from tests.cuda.test_values import ENTRIES, Flash, marked_twins
from tests.helpers import Layer, backward_ops, llama, peak, rows, stateful_layer, step, tokens

pytestmark = pytest.mark.cuda_memory


@pytest.mark.parametrize("layer", [stateful_layer, lambda: Layer(Flash())], ids=["dropout", "flash"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_regions_save_memory_and_leave_the_generator_where_forward_did(entry, layer):
    (model, plain), x = marked_twins(layer, depth=6), rows(8192, "cuda")
    run = ENTRIES[entry](model, x)
    step(run, x)
    after = torch.cuda.get_rng_state()
    step(plain, x)
    assert torch.equal(after, torch.cuda.get_rng_state())
    assert peak(model, run, x, device="cuda") < 0.5 * peak(plain, plain, x, device="cuda")


@pytest.mark.parametrize("entry", ENTRIES)
def test_backward_recomputes_under_autocast_on_autograds_thread(entry):
    (model, plain), x = marked_twins(Layer), rows(device="cuda")
    run = ENTRIES[entry](model, x)
    with torch.autocast("cuda", torch.bfloat16):
        losses = run(x).loss, plain(x).loss
    assert [backward_ops(loss)["gelu"] for loss in losses] == [3, 0]


def test_a_mode_with_cuda_graphs_says_that_it_runs_without():
    (model, _), x = marked_twins(Layer), rows(device="cuda")
    run = torch.compile(model, backend=fxstruct.backend(budget="64MiB"), mode="reduce-overhead")
    with pytest.warns(fxstruct.MemoryUseWarning, match="CUDA graphs"):
        step(run, x)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_the_budget_against_max_memory_allocated(compiler):
    model = llama(
        4, 1024, hidden_size=256, intermediate_size=1024, num_attention_heads=4, use_cache=False
    ).cuda()
    batch = {name: ids.cuda() for name, ids in tokens(16, 1024, 1024).items()}
    step(model, **batch)  # cuBLAS takes its workspace once, and keeps it
    budget = peak(model, model, device="cuda", **batch) // 3
    backend = fxstruct.backend(budget=budget, compiler=compiler)
    run = torch.compile(model, backend=backend)
    run(**batch).loss.backward()
    measured = peak(model, run, device="cuda", **batch)
    assert measured <= budget
    assert backend.plans[-1].peak_bytes == pytest.approx(measured, rel=0.05)
