"""Each recipe runs at its small size, within its budget."""

import runpy
import sys
import types

import pytest
import torch
import transformers as hf

import fxstruct
from benchmarks.meter import peak_bytes
from tests.integrations.test_distributed import torchrun
from tests.test_docs import ROOT


@pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")
@pytest.mark.parametrize(
    "name",
    [
        *("longest_context", "diffusion", "unet3d", "forces"),
        *(pytest.param(name, marks=pytest.mark.long) for name in ("fastest", "qlora")),
    ],
)
def test_a_recipe_fits(name, monkeypatch):
    monkeypatch.syspath_prepend(str(ROOT / "examples"))
    monkeypatch.setattr(sys, "argv", [name])
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")
    plan = fxstruct.plan_of(runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["model"])
    assert plan.measured_peak_bytes <= plan.budget_bytes < plan.baseline_peak_bytes


@pytest.mark.long
def test_the_recipe_for_weights_on_the_host_runs():
    assert torchrun("examples/larger_than_the_gpu.py").count("step 2: loss") == 2


@pytest.fixture
def will_it_fit():
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "will_it_fit.py")))


def saved_config(folder, **sizes):
    hf.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes).save_pretrained(folder)
    return str(folder)


def test_will_it_fit_gives_a_length_and_a_plot(will_it_fit, tmp_path, capsys):
    folder = saved_config(tmp_path, vocab_size=64, hidden_size=64, intermediate_size=64)
    plot = tmp_path / "plot.png"
    length = will_it_fit.main([folder, "1286 MiB", "QLoRA", "--tokens", "128", "--plot", str(plot)])
    assert f"1 x {length:,} tokens" in capsys.readouterr().out and plot.read_bytes().startswith(b"\x89PNG")
    assert 512 < length < 6 * 2**20 / (2 * 64 * 2)  # the inputs of two blocks alone would fill the rest


def test_will_it_fit_says_what_a_model_needs_if_nothing_fits(will_it_fit, tmp_path):
    folder = saved_config(tmp_path, vocab_size=2**17, hidden_size=2048, intermediate_size=128)
    with pytest.raises(SystemExit, match=r"does not fit in 4 GiB.* need over [56]\.\d GiB"):
        will_it_fit.main([folder, "4", "full"])


def test_will_it_fit_reads_a_cards_memory_as_people_type_it(will_it_fit, capsys):
    typed = ("24", "24GB", "24 gb", " 24G ", "24GiB", "24.0", "24576MiB")
    assert {will_it_fit.card_bytes(text) for text in typed} == {24 * 2**30}
    for text in ("24,5", "24576", "0", "lora"):
        with pytest.raises(SystemExit):
            will_it_fit.parse_options(["model", text, "lora"])
        assert "is not a card's memory" in capsys.readouterr().err


@pytest.mark.cuda_memory
@pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")
def test_the_length_that_will_it_fit_gives_runs_and_twice_that_does_not(will_it_fit, tmp_path, monkeypatch):
    monkeypatch.setattr(hf.masking_utils, "find_packed_sequence_indices", lambda _: None)  # it reads values
    folder = saved_config(tmp_path, vocab_size=32000, hidden_size=2048, intermediate_size=8192)
    config, options = (
        hf.AutoConfig.from_pretrained(folder),
        will_it_fit.parse_options([folder, "4GB", "lora"]),
    )
    config.num_attention_heads, config.num_key_value_heads, config.head_dim = 16, 16, 128
    empty, total = will_it_fit.build(config, options), options.memory - will_it_fit.CONTEXT_BYTES
    length = will_it_fit.longest(empty, 1, total + will_it_fit.overcounted_bytes(empty, "lora"))

    before, model = torch.cuda.memory_allocated(), will_it_fit.build(config, options, "cuda")
    optimizer = will_it_fit.ADAMW([weight for weight in model.parameters() if weight.requires_grad])
    fxstruct.limit(model, total=before + total)

    def highest(length):
        ids = torch.zeros(1, length, dtype=torch.long, device="cuda")
        peak = peak_bytes(lambda: model(input_ids=ids, labels=ids).loss.backward(), "cuda")
        optimizer.step()
        optimizer.zero_grad()
        return peak + torch.cuda.memory_allocated() - before

    assert max(highest(length) for _ in range(2)) <= total
    with pytest.warns(fxstruct.MemoryUseWarning, match="over the budget"):
        assert highest(2 * length) > total
