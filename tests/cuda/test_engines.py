"""Under 4-bit weights and an offloaded optimizer, at CUDA's allocator."""

import itertools
import warnings

import pytest
import torch
import transformers as hf

import fxstruct
from benchmarks.meter import peak_bytes

pytestmark = pytest.mark.cuda_memory
GIB = 2**30


@pytest.fixture(autouse=True)
def no_packed_sequences(monkeypatch):
    """Transformers reads the positions to learn that no mask is needed. The null runtime has no values."""
    monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda positions: None)


def llama(layers):
    config = hf.LlamaConfig(
        vocab_size=32000, hidden_size=2048, intermediate_size=5632, num_hidden_layers=layers,
        num_attention_heads=16, num_key_value_heads=8, use_cache=False,
    )  # fmt: skip
    with torch.device("meta"):
        return hf.LlamaForCausalLM(config).bfloat16().to_empty(device="cuda").train()


def backward(model):
    ids = torch.zeros(2, 4096, dtype=torch.long, device="cuda")
    model(input_ids=ids, labels=ids).loss.backward()


def test_qlora_fits_each_budget_and_a_lower_one_never_peaks_higher():
    bnb, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
    model = llama(4)
    for parent in list(model.model.layers.modules()):
        for name, linear in parent.named_children():
            if type(linear) is torch.nn.Linear:
                sizes = linear.in_features, linear.out_features
                layer = bnb.nn.Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4", device="meta")
                weight = bnb.nn.Params4bit(linear.weight.data, quant_type="nf4", compress_statistics=False)
                layer.weight = weight.to("cuda")
                setattr(parent, name, layer)
    model.is_loaded_in_4bit = True
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj", "up_proj"]))
    highest = []
    for budget in (4 * GIB, 2 * GIB, 3 * GIB // 2):
        fxstruct.limit(model, budget)
        with warnings.catch_warnings(action="error", category=fxstruct.MemoryUseWarning):
            peaks = [peak_bytes(lambda: (backward(model), model.zero_grad()), "cuda") for _ in range(5)]
        assert max(peaks) <= budget and peaks[-1] >= 0.75 * budget, peaks
        highest.append(max(peaks))
    assert all(more >= less for more, less in itertools.pairwise(highest))


@pytest.mark.parametrize("offload_gradients", [False, True])
def test_a_total_holds_under_an_optimizer_on_the_host(offload_gradients):
    optim = pytest.importorskip("torchao.optim")
    before, model = torch.cuda.memory_allocated(), llama(2)
    optimizer = optim.CPUOffloadOptimizer(
        model.parameters(), torch.optim.SGD, offload_gradients=offload_gradients, lr=0.1
    )
    total = before + 2 * GIB
    fxstruct.limit(model, total=total)
    peaks = []
    with warnings.catch_warnings(action="error", category=fxstruct.MemoryUseWarning):
        for _ in range(4):
            torch.cuda.reset_peak_memory_stats()
            backward(model)
            optimizer.step()
            optimizer.zero_grad()
            peaks.append(torch.cuda.max_memory_allocated())
    for weight in model.parameters():  # the optimizer's hooks would keep it, and its pinned memory, for good
        (weight._post_accumulate_grad_hooks or {}).clear()
    assert max(peaks) <= total and peaks[-1] - before >= 1.5 * GIB, peaks
