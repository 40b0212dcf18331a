"""What `explain` says will fit, against the allocator, at full size."""

import pytest
import torch
import transformers as hf
from torch.export import Dim

import fxstruct

pytestmark = pytest.mark.cuda_memory

GIB = 2**30


def llama_8b_with_lora(device):
    peft = pytest.importorskip("peft")
    config = hf.LlamaConfig(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
        num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=131072, use_cache=False,
    )  # fmt: skip
    with torch.device(device):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        lora = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])
        return peft.get_peft_model(model, lora).train()


def batch(length, device):
    ids = torch.zeros(1, length, dtype=torch.long, device=device)
    return {"input_ids": ids, "labels": ids.clone()}


def highest_allocation(run, optimizer, length):
    """Over two updates of two batches each."""
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        for _ in range(2):
            run(**batch(length, "cuda")).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


@pytest.mark.long  # it compiles the whole model twice
def test_the_largest_sequence_fits_and_a_tenth_more_does_not():
    options = {"compiler": "eager", "defer": True}
    shapes = {name: {1: Dim("length")} for name in ("input_ids", "labels")}
    plan = fxstruct.explain(
        llama_8b_with_lora("meta"),
        (),
        batch(4096, "meta"),
        total="24GiB",
        optimizer=torch.optim.AdamW,
        dynamic_shapes=shapes,
        **options,
    )
    length = plan.largest("length", total="24GiB")

    before, model = torch.cuda.memory_allocated(), llama_8b_with_lora("cuda")
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    run = torch.compile(model, backend=fxstruct.backend(budget="min", **options), dynamic=True)
    peaks = [highest_allocation(run, optimizer, size) - before for size in (length, length * 11 // 10)]
    print(f"{length} tokens and a tenth more:", *(f"{peak / GIB:.2f} GiB" for peak in peaks))
    assert peaks[0] <= 24 * GIB < peaks[1]
