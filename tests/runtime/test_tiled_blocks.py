"""Whole blocks in tiles, for long sequences, and whole encoders in tiles, for large batches."""

import gc

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct import _config
from fxstruct._planner.model.thresholds import Thresholds
from tests.cases import CASES
from tests.cases.harness import judge
from tests.helpers import (
    WIDTH,
    Call,
    Layer,
    Output,
    Stack,
    assert_same_training,
    backward_ops,
    peak,
    rows,
    tokens,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore::fxstruct.MemoryUseWarning")  # the meter is what counts

LENGTH, HIDDEN = 1024, 64
STATE = LENGTH * HIDDEN * 4  # the bytes of one hidden state


@pytest.fixture(autouse=True)
def small_blocks_are_tiled(monkeypatch):
    monkeypatch.setattr(_config, "SMALLEST_TILED_BLOCK", 1024)
    monkeypatch.setattr(_config, "LEAST_TILING_BUDGET", 1024)


def decoder(family="llama", layers=3, attention="sdpa", **options):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 224, "num_attention_heads": 8, "head_dim": 8}
    usual = {"num_key_value_heads": 4, "pad_token_id": 0, "use_cache": False}
    config = hf.AutoConfig.for_model(
        family, vocab_size=64, num_hidden_layers=layers, **sizes | usual | options
    )
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()


def with_adapters(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.inject_adapter_in_model(config, model)


def tiled_lines(model):
    return "\n".join(fxstruct.plan_of(model).tiled)


@pytest.mark.parametrize(
    "name",
    ["forward_mode_then_backward", "function_mode", "list_appended_in_region", "python_random", "batchnorm"],
)
def test_a_tiled_block_matches_the_plain_one(name, monkeypatch):
    monkeypatch.setattr(Thresholds, "first", lambda budget: Thresholds(wide=64, tile=256, hidden=1))
    build = next(build for build in CASES if build.__name__ == name)
    result = judge(build, lambda model, *_: fxstruct.limit(model, "min", regions=["block"]))
    assert result.status == "pass", result.detail


@pytest.fixture
def unlucky_garbage_collector():
    gc.disable()
    with torch._dynamo.config.patch(run_gc_after_compile=False):
        yield
    gc.enable()


def test_a_long_sequence_fits_a_few_hidden_states_from_the_first_step(unlucky_garbage_collector):
    (model, plain), batch = twins(with_adapters(decoder(layers=4))), tokens(1, LENGTH)
    fxstruct.limit(model, 16 * STATE)
    assert max(peak(model, model, **batch) for _ in range(2)) <= 16 * STATE < peak(plain, plain, **batch) / 5
    assert_same_training(model, model, plain, **batch)
    assert tiled_lines(model) == "4 whole blocks, on inputs of 256.0 KiB"
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.cuda
def test_attention_runs_once_when_the_host_has_room():
    model, plain = twins(with_adapters(decoder(layers=4, num_key_value_heads=8)).cuda())
    batch = {name: ids.cuda() for name, ids in tokens(1, LENGTH).items()}
    fxstruct.limit(model, 11 * STATE, offload="64MiB")
    for _ in range(2):
        assert_same_training(model, model, plain, **batch)
    model.zero_grad()
    counts = backward_ops(model(**batch).loss)
    attention = {name: count for name, count in counts.items() if "attention" in name}
    assert list(attention.values()) == [4 * 4] and "backward" in min(attention)
    assert fxstruct.plan_of(model).host_bytes >= 2 * STATE


DECODERS = {
    "norms of queries and keys": lambda: decoder("qwen3", 2),
    "one key for all heads": lambda: decoder("gemma", 2, num_key_value_heads=1),
    "attention beside the MLP": lambda: decoder("gpt_neox", 2),
    "attention written out": lambda: decoder("gemma2", 2, "eager"),
    "dropout in attention": lambda: decoder("qwen2", 2, attention_dropout=0.2),
    "a cache": lambda: decoder("mistral", 2, use_cache=True, sliding_window=100),
}


@pytest.mark.parametrize("kind", DECODERS)
def test_other_decoders_with_padding(kind):
    (model, plain), batch = twins(DECODERS[kind]()), tokens(2, 128)
    batch["attention_mask"] = (torch.arange(128) < torch.tensor([[128], [90]])).long()
    fxstruct.limit(model, 7 * STATE)
    for _ in range(2):
        assert_same_training(model, model, plain, **batch)
    assert "2 whole blocks" in tiled_lines(model)


def test_lengths_that_change_under_autocast():
    model, plain = twins(decoder(layers=2))
    fxstruct.limit(model, 8 * STATE)
    for length in (384, 301, 400):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            assert_same_training(model, model, plain, tolerance=2e-2, **tokens(1, length))
        assert "2 whole blocks" in tiled_lines(model)


class Doubled(torch.autograd.Function):
    """Its backward is not its forward's derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0].cos()


OBSTACLES = {
    "dropout cannot run in tiles": lambda: nn.Dropout(0.3),
    "batch_norm cannot run in tiles": lambda: nn.BatchNorm1d(4 * WIDTH),
    "softmax mixes its rows": lambda: nn.Softmax(0),
    "3 whole blocks": lambda: Call(lambda x: x * Doubled.apply(x[:, :1])),
    "its custom Functions cannot run in tiles": lambda: Call(lambda x: Doubled.apply(x)),
    "it is not one graph": lambda: Call(lambda x: x * 2 if x.sum() > 0 else x * 3),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_what_tiles_would_change_stays_whole(cause):
    (model, plain), x = twins(Stack(3, lambda: Layer(OBSTACLES[cause]()))), rows()
    seen = []
    model.layers[1].up.register_forward_hook(lambda module, args, output: seen.append(output.shape))
    fxstruct.limit(model, 24 * x.nbytes)
    for _ in range(2):
        assert_same_training(model, model, plain, x)
    assert cause in tiled_lines(model) and seen == [(len(x), 4 * WIDTH)] * 2


def test_running_out_of_memory_says_why_blocks_stayed_whole():
    def run_out(gradient):
        raise torch.OutOfMemoryError

    cause, x = "its custom Functions cannot run in tiles", rows().requires_grad_()
    x.register_hook(run_out)
    model = fxstruct.limit(Stack(3, lambda: Layer(OBSTACLES[cause]())), 24 * x.nbytes)
    with pytest.raises(torch.OutOfMemoryError, match=f"a block is not tiled: {cause}"):
        model(x).loss.backward()


def test_four_bit_weights_with_adapters():
    bnb = pytest.importorskip("bitsandbytes")

    def build():
        torch.manual_seed(0)
        model = decoder(layers=2, intermediate_size=256)
        for parent in list(model.model.layers.modules()):
            for name, child in parent.named_children():
                if type(child) is nn.Linear:
                    sizes = child.in_features, child.out_features
                    setattr(
                        parent,
                        name,
                        bnb.nn.Linear4bit(*sizes, False, torch.float32, quant_type="nf4").to("cpu"),
                    )
        model.is_loaded_in_4bit = True
        model.enable_input_require_grads()
        return with_adapters(model)

    model, plain = build(), build()
    fxstruct.limit(model, 5 * STATE)
    for length in (256, 200):
        assert_same_training(model, model, plain, **tokens(1, length))
        assert tiled_lines(model).startswith("2 whole blocks") and "\n" not in tiled_lines(model)


class Contrastive(nn.Module):
    chunks = 0

    def __init__(self, **options):
        super().__init__()
        sizes = {
            "hidden_size": 32,
            "intermediate_size": 128,
            "num_attention_heads": 2,
            "num_hidden_layers": 3,
        }
        self.images = hf.ViTModel(hf.ViTConfig(image_size=16, patch_size=4, **sizes, **options))
        self.texts = hf.SiglipTextModel(hf.SiglipTextConfig(vocab_size=64, **sizes))

    def embed(self, encoder, items):
        def pooled(items):
            return encoder(items).pooler_output

        if not self.chunks:
            return pooled(items)
        return torch.cat([checkpoint(pooled, part, use_reentrant=False) for part in items.chunk(self.chunks)])

    def forward(self, images, texts):
        scores = self.embed(self.images, images) @ self.embed(self.texts, texts).T
        return Output(F.cross_entropy(scores, torch.arange(len(scores), device=scores.device)), scores)


def pairs(count):
    return torch.randn(count, 3, 16, 16), torch.randint(64, (count, 16))


def test_encoders_peak_no_higher_than_chunked_by_hand():
    (model, plain), batch = twins(Contrastive().train()), pairs(128)
    plain.chunks = 16
    by_hand = peak_bytes(lambda: plain(*batch).loss.backward(), "cpu")
    fxstruct.limit(model, by_hand)
    assert max(peak(model, model, *batch) for _ in range(2)) <= by_hand
    assert_same_training(model, model, plain, *batch)
    assert "not tiled" not in tiled_lines(model)


class ImagePair(Contrastive):
    """Two ViT-B, at their real size."""

    def __init__(self):
        nn.Module.__init__(self)
        self.images, self.texts = (hf.ViTModel(hf.ViTConfig()) for _ in range(2))


@pytest.mark.cuda_memory
def test_a_pair_of_vit_b_peaks_no_higher_than_chunked_by_hand():
    with torch.device("cuda"):
        model, batch = ImagePair().bfloat16().train(), torch.randn(2, 512, 3, 224, 224, dtype=torch.bfloat16)
    model.chunks = 16
    by_hand = min(peak(model, model, *batch, device="cuda") for _ in range(2))  # the first takes workspaces
    model.chunks = 0
    fxstruct.limit(model, by_hand)
    peaks = [peak(model, model, *batch, device="cuda") for _ in range(3)]
    print(*(f"{size / 2**30:.2f} GiB" for size in (by_hand, *peaks)))
    assert max(peaks) <= by_hand


def test_an_encoder_with_dropout_runs_block_by_block():
    (model, plain), batch = twins(Contrastive(hidden_dropout_prob=0.1).train()), pairs(64)
    fxstruct.limit(model, "2MiB")
    for _ in range(2):
        assert_same_training(model, model, plain, *batch)
    assert "images is not tiled along its batch: dropout cannot run in tiles" in tiled_lines(model)


def test_explain_gives_a_length_that_runs():
    model, length = decoder(layers=2), torch.export.Dim("length")
    batch, shapes = tokens(1, 64), {"input_ids": {1: length}, "labels": {1: length}}
    plan = fxstruct.explain(model, (), batch, offload=True, dynamic_shapes=shapes)
    longest = plan.largest("length", within=16 * STATE)
    fxstruct.limit(model, 16 * STATE)
    assert 0.7 * 16 * STATE < peak(model, model, **tokens(1, longest)) <= 16 * STATE


@pytest.mark.parametrize("kind", ["padded", "packed", "windowed"])
def test_a_mask_of_all_pairs_is_never_whole(kind):
    length, window = 4096, {"sliding_window": 500 if kind == "windowed" else None}
    (model, plain), batch = twins(decoder("mistral", 1, num_attention_heads=4, **window)), tokens(1, length)
    if kind == "packed":
        batch["position_ids"] = (torch.arange(length) % 1500)[None]
    elif kind == "padded":
        batch["attention_mask"] = (torch.arange(length) < length - 3)[None].long()
    fxstruct.limit(model, budget := 3 * length**2)  # attention would make the whole mask float32
    assert max(peak(model, model, **batch) for _ in range(2)) <= budget
    assert_same_training(model, model, plain, **batch)
