"""`limit` inside the trainers that people use. Where a library is absent, its tests skip."""

import copy
import functools
import random

import pytest
import torch
import transformers as hf

import fxstruct
from tests.helpers import Stack, assert_same_training, llama, peak, rows, step, twins
from tests.integrations.test_integrations import with_lora

MIB = 2**20
QUIET = {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
pytestmark = pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")


class Peaks(hf.TrainerCallback):
    """The measured peak of each batch."""

    def __init__(self):
        self.peaks = []

    def on_step_end(self, args, state, control, model, **_):
        self.peaks.append(fxstruct.plan_of(model).measured_peak_bytes)

    on_substep_end = on_step_end


def losses_of(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def compare(make_trainer, plain, budget, tolerance=1e-4):
    """Train a limited copy and the plain model. Returns the copy's highest peak."""
    expected = losses_of(make_trainer(copy.deepcopy(plain)))
    trainer = make_trainer(fxstruct.limit(plain, budget))
    trainer.add_callback(watcher := Peaks())
    assert losses_of(trainer) == pytest.approx(expected, rel=tolerance)
    assert max(watcher.peaks) <= budget
    return max(watcher.peaks)


def words(count, vocab):
    return " ".join(f"w{random.randrange(vocab - 2)}" for _ in range(count))


def tokenizer(vocab):
    tokenizers = pytest.importorskip("tokenizers")
    names = ["<pad>", "<end>", *(f"w{index}" for index in range(vocab - 2))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "<pad>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")


def test_trainer_with_lora_accumulation_and_evaluation(tmp_path):
    pytest.importorskip("accelerate")
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4096, (12, 256))]
    arguments = hf.TrainingArguments(
        tmp_path, max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        eval_strategy="steps", eval_steps=1, learning_rate=1e-2, **QUIET,
    )  # fmt: skip
    plain = with_lora(llama(6, 4096))
    assert peak(plain, plain, **hf.default_data_collator(data[:2])) > 3 * 8 * MIB
    highest = compare(
        lambda m: hf.Trainer(m, arguments, train_dataset=data, eval_dataset=data[:2]), plain, 8 * MIB
    )
    assert highest > 6 * MIB


def test_trainer_through_a_batch_with_no_labels(tmp_path):
    pytest.importorskip("accelerate")
    data = [{"input_ids": ids, "labels": ids.clone()} for ids in torch.randint(4096, (3, 256))]
    data[1]["labels"].fill_(-100)
    arguments = hf.TrainingArguments(
        tmp_path, max_steps=3, per_device_train_batch_size=1, optim="sgd", learning_rate=0.1, **QUIET
    )
    plain = llama(1, 4096)
    limited = fxstruct.limit(copy.deepcopy(plain), 8 * MIB)
    for model in (plain, limited):
        hf.Trainer(model, arguments, train_dataset=data).train()
    assert fxstruct.plan_of(limited).deferred
    torch.testing.assert_close(limited.state_dict(), plain.state_dict())


@pytest.mark.parametrize("checkpointing", [True, False], ids=["defaults", "without its checkpointing"])
@pytest.mark.long
def test_sft_on_rows_of_many_lengths(tmp_path, checkpointing):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    random.seed(0)
    data = datasets.Dataset.from_dict({"text": [words(random.randint(16, 64), 256) for _ in range(12)]})

    def make_trainer(model):
        torch.manual_seed(0)
        options = {} if checkpointing else {"gradient_checkpointing": False}
        config = trl.SFTConfig(tmp_path, max_steps=6, per_device_train_batch_size=2, **options, **QUIET)
        lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
        return trl.SFTTrainer(
            model, config, train_dataset=data, processing_class=tokenizer(256), peft_config=lora
        )

    # Its default is bfloat16, and its own loss takes 9 MiB.
    compare(make_trainer, llama(8, 256, intermediate_size=1024), 14 * MIB, tolerance=1e-2)


@pytest.mark.long
def test_dpo_with_its_defaults(tmp_path):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    random.seed(0)
    columns = {name: [f" {words(16, 256)}" for _ in range(8)] for name in ("prompt", "chosen", "rejected")}
    data = datasets.Dataset.from_dict(columns)

    def make_trainer(model):
        torch.manual_seed(0)
        config = trl.DPOConfig(tmp_path, max_steps=4, per_device_train_batch_size=2, **QUIET)
        return trl.DPOTrainer(
            model, args=config, train_dataset=data, processing_class=tokenizer(256),
            peft_config=peft.LoraConfig(target_modules=["q_proj", "v_proj"]),
        )  # fmt: skip

    compare(make_trainer, llama(8, 256, intermediate_size=1024), 14 * MIB, tolerance=1e-2)


def trl_trainer(name, model, tmp_path, lora, checkpointing):
    """One of TRL's trainers, on rows of 96 tokens."""
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    random.seed(0), torch.manual_seed(0)
    lengths = {"text": 96} if name == "SFT" else {"prompt": 80}
    lengths |= {"chosen": 16, "rejected": 16} if name == "DPO" else {}
    data = {column: [f" {words(n, 256)}" for _ in range(12)] for column, n in lengths.items()}
    options, parts = {"per_device_train_batch_size": 2 if name == "DPO" else 4}, {}
    if name in ("GRPO", "Distillation"):
        options["max_completion_length"] = 16
    if name == "GRPO":
        options["num_generations"] = 2
        parts["reward_funcs"] = lambda completions, **_: [float(len(text)) for text in completions]
    elif name == "Distillation":
        parts["teacher_model"] = llama(2, 256)
    elif name == "DPO" and not lora:
        parts["ref_model"] = llama(2, 256)
    config = getattr(trl, f"{name}Config")(
        tmp_path, max_steps=3, bf16=False, gradient_checkpointing=checkpointing, **options, **QUIET
    )
    return getattr(trl, f"{name}Trainer")(
        model, args=config, train_dataset=datasets.Dataset.from_dict(data), processing_class=tokenizer(256),
        peft_config=peft.LoraConfig(target_modules=["q_proj", "v_proj"]) if lora else None, **parts,
    )  # fmt: skip


@pytest.mark.parametrize("lora", [True, False], ids=["LoRA", "all weights"])
@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO", "Distillation"])
@pytest.mark.long
def test_trl_is_measured_within_a_budget_that_bites(tmp_path, name, lora):
    make_trainer = functools.partial(trl_trainer, name, tmp_path=tmp_path, lora=lora, checkpointing=False)
    plain = llama(8, 256, intermediate_size=2048)  # TRL's own loss takes 50 MiB at any size
    roomy = compare(make_trainer, copy.deepcopy(plain), 1024 * MIB, tolerance=1e-3)
    assert compare(make_trainer, plain, int(0.6 * roomy), tolerance=1e-3) > 0.4 * roomy


@pytest.mark.pretrained
@pytest.mark.long
def test_pretrained_lora_under_sft(tmp_path):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    name = "HuggingFaceTB/SmolLM2-135M"
    data = datasets.Dataset.from_dict({"text": ["The tide came in. " * n for n in (12, 30, 5, 21, 26, 9)]})

    def make_trainer(model):
        torch.manual_seed(0)
        config = trl.SFTConfig(tmp_path, max_steps=6, per_device_train_batch_size=1, bf16=False, **QUIET)
        lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
        return trl.SFTTrainer(model, config, train_dataset=data, peft_config=lora)

    compare(make_trainer, hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), 250 * MIB)


def test_accelerate_with_mixed_precision():
    accelerate = pytest.importorskip("accelerate")
    model, plain = twins(Stack(8))
    accelerate.state.AcceleratorState._reset_state(True)
    try:
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        run, plain = accelerator.prepare(fxstruct.limit(model, "5MiB", defer=False), plain)
        for _ in range(2):
            assert_same_training(model, run, plain, rows())
        assert 4 * MIB < peak(model, run, rows()) <= 5 * MIB < peak(plain, plain, rows()) / 2
        step(accelerator.unwrap_model(run, keep_fp32_wrapper=False), rows(256))
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.stack = Stack(4)

        def training_step(self, batch):
            return self.stack(batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    (model, plain), batches = twins(Task()), torch.utils.data.DataLoader(rows(4096), 1024)
    fxstruct.limit(model, "4MiB")
    for task in (model, plain):
        quiet = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(task, batches)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert 3 * MIB < fxstruct.plan_of(model).measured_peak_bytes <= 4 * MIB


@pytest.mark.long
def test_a_diffusers_unet():
    diffusers = pytest.importorskip("diffusers")
    model, plain = twins(
        diffusers.UNet2DConditionModel(
            block_out_channels=(16, 32), layers_per_block=1, cross_attention_dim=16, norm_num_groups=4,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), attention_head_dim=2,
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        )
    )  # fmt: skip
    batch = torch.randn(2, 4, 32, 32), torch.tensor([1, 2]), torch.randn(2, 8, 16)

    def loss(either):
        return type("Output", (), {"loss": either(*batch).sample.square().mean()})

    budget = peak(plain, loss, plain) // 2
    fxstruct.limit(model, budget)
    for _ in range(3):
        model.zero_grad()
        step(loss, model)
    assert 0.85 * budget < peak(model, loss, model) <= budget
    step(loss, model), step(loss, plain)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
