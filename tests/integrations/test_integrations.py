"""Transformers, PEFT, Accelerate and Lightning. Where a library is absent, its tests skip."""

import copy

import pytest
import torch
import transformers as hf
from torch._dynamo.utils import counters

import fxstruct
from tests.helpers import Stack, assert_same_training, backward_ops, llama, peak, rows, step, tokens, twins


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def trainer_losses(model, batch, folder, steps=3):
    pytest.importorskip("accelerate")
    dataset = [{"input_ids": ids, "labels": ids} for ids in batch["input_ids"]]
    arguments = hf.TrainingArguments(
        folder, max_steps=steps, logging_steps=1, per_device_train_batch_size=len(dataset),
        learning_rate=1e-3, save_strategy="no", report_to=[], disable_tqdm=True, use_cpu=True,
    )  # fmt: skip
    trainer = hf.Trainer(model, arguments, train_dataset=dataset)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_generate_and_save_pretrained_work_after_mark(tmp_path):
    model, plain = twins(llama())
    assert_same_training(model, fxstruct.mark(model), plain, **tokens())
    assert model(**tokens()).past_key_values.get_seq_length() == 16
    prompt = tokens(1, 4)["input_ids"]
    assert torch.equal(*(m.generate(prompt, max_new_tokens=4, do_sample=False) for m in (model, plain)))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        hf.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), plain.state_dict()
    )


def test_the_librarys_own_checkpointing_is_not_doubled():
    model = fxstruct.mark(llama())
    once = backward_ops(model(**tokens()).loss)["silu"]
    model.gradient_checkpointing_enable()
    assert backward_ops(model(**tokens()).loss)["silu"] == once == 2
    loss = torch.compile(model, backend=fxstruct.backend(compiler="eager"))(**tokens()).loss
    with torch.profiler.profile() as profile:
        loss.backward()
    assert sum(event.name == "aten::silu" for event in profile.events()) == 2


def test_compiled_lora_under_trainer(tmp_path):
    model, reference = twins(with_lora(llama()))
    batch, graphs, losses = tokens(), [], []
    reference.compile(backend="aot_eager")
    fxstruct.mark(model).compile(backend="fxstruct", options={"compiler": "eager", "budget": 0.8})
    for either in (reference, model):
        torch.compiler.reset()
        counters.clear()
        losses.append(trainer_losses(either, batch, tmp_path))
        graphs.append(counters["stats"]["unique_graphs"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert 0 < graphs[1] <= graphs[0]


@pytest.mark.pretrained
def test_pretrained_lora_under_trainer(tmp_path):
    load = hf.AutoModelForCausalLM.from_pretrained
    plain = with_lora(load("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)).train()
    model, batch = fxstruct.mark(copy.deepcopy(plain)), tokens(1, 256, 4000)
    assert trainer_losses(model, batch, tmp_path, 2) == pytest.approx(
        trainer_losses(plain, batch, tmp_path, 2), rel=1e-5
    )
    assert peak(model, model, **batch) < 0.6 * peak(plain, plain, **batch)


@pytest.mark.pretrained
def test_pretrained_resnet_keeps_its_batch_norm_statistics():
    model, plain = twins(hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train())
    fxstruct.mark(model)
    for _ in range(2):
        assert_same_training(
            model, model, plain, pixel_values=torch.randn(2, 3, 64, 64), labels=torch.tensor([1, 2])
        )


def test_accelerate_with_mixed_precision():
    accelerate = pytest.importorskip("accelerate")
    model, plain = twins(Stack(2))
    accelerate.state.AcceleratorState._reset_state(True)
    try:
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        assert_same_training(
            model, accelerator.prepare(fxstruct.mark(model)), accelerator.prepare(plain), rows(8)
        )
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


def test_lightning_fabric_compiles_again_with_the_same_backend():
    lightning = pytest.importorskip("lightning")
    model, backend = Stack(), fxstruct.backend(budget="6MiB", compiler="eager")
    run = lightning.Fabric(accelerator="cpu").setup(torch.compile(model, backend=backend))
    step(run, rows())
    assert backend.plans
    assert peak(model, run, rows()) <= 6 * 2**20


def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.stack = Stack(2)

        def training_step(self, batch):
            return self.stack(batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    (model, plain), batches = twins(Task()), torch.utils.data.DataLoader(rows(16), 8)
    for task in (fxstruct.mark(model), plain):
        quiet = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(task, batches)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    step(model.stack, rows())
    assert peak(model, model.stack, rows()) < peak(plain, plain.stack, rows())
