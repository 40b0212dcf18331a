"""`limit` and `total=` on CUDA's allocator. No test here reads a value, so the null runtime serves."""

import gc
import random

import pytest
import torch
import transformers as hf

import fxstruct
from tests.helpers import Stack, peak, rows

GIB, MIB = 2**30, 2**20
pytestmark = [pytest.mark.cuda_memory, pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")]


@pytest.fixture(autouse=True)
def empty_card():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def large_llama():
    config = hf.LlamaConfig(
        vocab_size=32000, hidden_size=2048, intermediate_size=8192, num_hidden_layers=32,
        num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192, use_cache=False,
    )  # fmt: skip
    with torch.device("cuda"):
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def train(model, lengths):
    """Two accumulated batches to a step."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for count, length in enumerate(lengths, 1):
        ids = torch.zeros(1, length, dtype=torch.long, device="cuda")
        model(input_ids=ids, labels=ids).loss.backward()
        if count % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


def test_a_total_holds_with_accumulation_and_the_optimizers_state():
    assert 18 * GIB < train(fxstruct.limit(large_llama(), total="22GiB"), [8192] * 6) <= 22 * GIB


def test_with_no_number_it_fills_the_share_of_the_card_that_the_process_has():
    cap(22 * GIB)
    lengths = random.Random(0)
    assert (
        train(fxstruct.limit(large_llama()), [lengths.randint(1024, 8192) for _ in range(16)])
        > 0.75 * 22 * GIB
    )


def test_a_total_too_small_for_the_optimizer_is_refused_with_figures():
    with pytest.raises(fxstruct.BudgetError, match=r"optimizer state \(7\.7 GiB\)"):
        train(fxstruct.limit(large_llama(), total="14GiB"), [1024] * 2)
    assert torch.cuda.max_memory_allocated() <= 14 * GIB


def cap(nbytes):
    torch.cuda.set_per_process_memory_fraction(nbytes / torch.cuda.mem_get_info()[1])


def test_an_optimizer_too_large_for_the_device_is_refused_before_the_allocator_fails():
    cap(14 * GIB)
    with pytest.raises(fxstruct.BudgetError, match=r"optimizer state \(7\.7 GiB\)"):
        train(fxstruct.limit(large_llama()), [1024] * 2)
    assert not torch.cuda.memory_stats()["num_ooms"]


def test_a_forward_that_runs_out_of_memory_lets_go_of_what_it_kept():
    model, x, taken = Stack(16).cuda(), rows(2**18, "cuda"), []
    cap(4 * GIB)
    fxstruct.limit(model, defer=False)
    assert max(peak(model, model, x, device="cuda") for _ in range(2)) > 2 * GIB

    def take_what_is_free(*_):
        torch.cuda.empty_cache()
        taken.append(torch.UntypedStorage(4 * GIB - torch.cuda.memory_reserved() - 32 * MIB, device="cuda"))

    model.layers[14].norm.register_forward_hook(take_what_is_free)
    with pytest.warns(fxstruct.MemoryUseWarning, match="over the budget"):  # the hook filled the device
        model(x).loss.backward()
    assert torch.cuda.memory_stats()["num_ooms"] == 1


def test_an_evaluation_of_a_very_long_sequence_tiles_whole_blocks(monkeypatch):
    monkeypatch.setattr(hf.masking_utils, "find_packed_sequence_indices", lambda _: None)  # it reads values
    config = hf.LlamaConfig(num_hidden_layers=2, num_key_value_heads=8, use_cache=False)
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.zeros(1, 2**17, dtype=torch.long)  # a hidden state takes 1 GiB
    before = torch.cuda.memory_allocated()
    with torch.inference_mode():
        fxstruct.limit(model, "8GiB")(input_ids=ids, labels=ids)
    assert torch.cuda.max_memory_allocated() - before <= 8 * GIB


@pytest.mark.long
def test_trainer_with_evaluation_on_batches_of_many_lengths(tmp_path, monkeypatch):
    """Llama 3.2 3B with LoRA on 24 GiB."""
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(
        hf.masking_utils, "find_packed_sequence_indices", lambda positions: None
    )  # it reads values
    cap(24 * GIB)
    config = hf.LlamaConfig(
        vocab_size=128256, hidden_size=3072, intermediate_size=8192, num_hidden_layers=28,
        num_attention_heads=24, num_key_value_heads=8, tie_word_embeddings=True,
    )  # fmt: skip
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    lengths = random.Random(0)

    def data(sizes):
        return [dict.fromkeys(("input_ids", "labels"), torch.zeros(n, dtype=torch.long)) for n in sizes]

    arguments = hf.TrainingArguments(
        tmp_path, num_train_epochs=1, per_device_train_batch_size=1, per_device_eval_batch_size=1,
        gradient_accumulation_steps=2, eval_strategy="steps", eval_steps=10, save_strategy="no", report_to=[],
        dataloader_pin_memory=False,
    )  # fmt: skip
    batches = data([300, 16000, *(lengths.randint(300, 16000) for _ in range(198))])
    trainer = hf.Trainer(fxstruct.limit(model), arguments, None, batches, data([300, 16000, 5000]))
    trainer.train()
    assert trainer.state.global_step == 100 and not torch.cuda.memory_stats()["num_ooms"]
    assert torch.cuda.max_memory_allocated() > 18 * GIB


def test_offloading_goes_below_what_recomputation_reaches():
    model, x = Stack(32).cuda(), rows(2**18, "cuda")

    def lowest(model, offload):
        fxstruct.limit(model, "min", offload=offload, defer=False)
        return [peak(model, model, x, device="cuda") for _ in range(3)][-1]

    recomputed, shallow = lowest(model, False), lowest(Stack(2).cuda(), False)
    # Thirty more blocks cost only the inputs that are on their way to the host or back.
    offloaded, bound = lowest(model, True), shallow + 2 * x.nbytes
    assert offloaded <= bound < recomputed and offloaded < 0.7 * recomputed
    fxstruct.limit(model, budget := int(0.8 * recomputed), offload=True, defer=False)
    assert max(peak(model, model, x, device="cuda") for _ in range(3)) <= budget


def test_a_step_is_measured_without_resetting_the_users_statistics():
    model, x = fxstruct.limit(Stack().cuda(), "256MiB"), rows(2**15, "cuda")
    model(x).loss.backward()  # the libraries take their workspaces
    torch.empty(GIB, dtype=torch.uint8, device="cuda")
    record = torch.cuda.max_memory_allocated()
    for _ in range(3):
        model.zero_grad()
        model(x).loss.backward()
    measured = fxstruct.plan_of(model).measured_peak_bytes
    assert torch.cuda.max_memory_allocated() == record
    assert measured == pytest.approx(peak(model, model, x, device="cuda"), rel=0.01)


def test_the_backend_takes_a_total():
    model, x = Stack(8).cuda(), rows(2**17, "cuda")
    model.ballast = torch.nn.Buffer(torch.empty(GIB, dtype=torch.uint8, device="cuda"))
    model(x[:8]).loss.backward()
    total = torch.cuda.memory_allocated() + 600 * MIB
    model.compile(backend=fxstruct.backend(total=total, compiler="eager"))
    for _ in range(3):
        model(x).loss.backward()
    assert total - 150 * MIB < torch.cuda.max_memory_allocated() <= total


def test_blocks_are_tiled_only_where_recomputing_cannot_fit_and_the_report_says_what_that_costs():
    model, x = Stack(8).cuda(), rows(2**20, "cuda")
    plain = peak(model, model, x, device="cuda")
    fxstruct.limit(model, budget := 28 * x.nbytes)
    assert max(peak(model, model, x, device="cuda") for _ in range(3)) <= budget
    assert "whole blocks" not in str(fxstruct.plan_of(model))
    fxstruct.limit(model, budget := 9 * x.nbytes)
    assert max(peak(model, model, x, device="cuda") for _ in range(3)) <= budget
    plan = fxstruct.plan_of(model)
    assert "whole blocks" in str(plan) and "about 0%" not in str(plan)
    assert plan.baseline_peak_bytes == pytest.approx(plain, rel=0.2)


def test_weights_that_were_left_on_the_host_are_named():
    with pytest.raises(fxstruct.Error, match="weights are on the host"):
        fxstruct.limit(Stack(2), "1GiB", offload="1GiB")(rows(8, "cuda"))
