import copy
import functools
import inspect
import pickle
import warnings
from math import sqrt
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils import checkpoint as stock

import fxstruct
from benchmarks.meter import peak_bytes
from benchmarks.workloads import UNet
from tests.helpers import (
    Layer,
    Stack,
    assert_same_training,
    backward_ops,
    is_region,
    llama,
    peak,
    rows,
    stateful_layer,
    twins,
)


def regions(model):
    return [name for name, module in model.named_modules() if is_region(module)]


def test_a_marked_module_looks_unmarked():
    layer, plain = twins(Layer())
    calls = []
    layer.register_forward_hook(lambda *_: calls.append(1))
    assert fxstruct.region(layer) is layer
    layer(rows(2))
    assert isinstance(layer, Layer) and calls == [1]
    assert (repr(layer), list(layer.state_dict())) == (repr(plain), list(plain.state_dict()))
    assert inspect.signature(layer.forward) == inspect.signature(plain.forward)
    assert type(fxstruct.unmark(layer)) is Layer and vars(layer).keys() == vars(plain).keys()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_stay_marked(duplicate):
    model, plain = twins(Stack())
    copied = duplicate(fxstruct.mark(model, keep=torch.ops.aten.native_layer_norm))
    assert_same_training(copied, copied, plain, rows())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert peak(copied, copied, rows()) < 0.6 * peak(plain, plain, rows())


def test_functions_methods_and_classes(device):
    class ByMethod(Layer):
        @fxstruct.region(name="by method")
        def forward(self, x):
            return super().forward(x)

    @fxstruct.region
    class ByClass(Layer):
        pass

    class ByFunction(Layer):
        def forward(self, x):
            return fxstruct.region(Layer.forward)(self, x)

    class ByCall(Layer):
        def forward(self, x):
            return fxstruct.checkpoint(super().forward, x=x, use_reentrant=True, preserve_rng_state=False)

    plain, x = Stack().to(device), rows(device=device)
    for layer in (ByMethod, ByClass, ByFunction, ByCall):
        model = Stack(layer=layer).to(device)
        model.load_state_dict(plain.state_dict())
        assert_same_training(model, model, plain, x)
        assert peak(model, model, x, device=device) < 0.5 * peak(plain, plain, x, device=device)


def test_a_forward_that_another_library_replaced():
    model, plain = twins(Stack())
    for layer in model.layers:
        layer.forward = functools.partial(Layer.forward, layer)
    assert peak(model, fxstruct.mark(model), rows()) < 0.5 * peak(plain, plain, rows())
    assert isinstance(fxstruct.unmark(model).layers[0].forward, functools.partial)


def test_under_no_grad_nothing_is_recorded():
    modes = []
    probe = fxstruct.region(lambda: modes.append(torch._C._len_torch_dispatch_stack()))
    with torch.no_grad():
        probe()
    probe()
    assert modes == [0, 1]


def test_nested_regions_hold_one_inner_region_at_a_time():
    model, plain = twins(Stack(8))
    fxstruct.region(fxstruct.mark(model))
    assert_same_training(model, model, plain, rows())
    assert peak(model, model, rows()) < 0.4 * peak(plain, plain, rows())
    assert backward_ops(model(rows(4)).loss)["gelu"] == 16


@pytest.mark.parametrize(
    ("backend", "layer"),
    [("eager", stateful_layer), ("aot_eager", lambda: Layer(nn.BatchNorm1d(128))), ("inductor", Layer)],
)
def test_regions_save_memory_under_stock_compile(backend, layer):
    model, plain = twins(Stack(4, layer))
    marked = torch.compile(fxstruct.mark(model), backend=backend, fullgraph=True)
    assert_same_training(model, marked, plain, rows())
    assert peak(model, marked, rows()) < 0.6 * peak(plain, plain, rows())


def test_checkpoint_follows_a_selective_policy():
    layer = Layer()
    contexts = functools.partial(stock.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    counts = backward_ops(fxstruct.checkpoint(layer, rows(4), context_fn=contexts).sum())
    assert (counts["addmm"], counts["gelu"]) == (0, 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_nothing_is_recomputed_twice_inside_stock_checkpoint(reentrant):
    layer = fxstruct.region(Layer())
    output = stock.checkpoint(layer, rows(4).requires_grad_(), use_reentrant=reentrant)
    assert backward_ops(output.sum())["gelu"] == 1


@pytest.mark.parametrize(
    "selector",
    [
        "auto",
        "layers.*",
        ["layers.[01]"],
        [Layer],
        [lambda m: hasattr(m, "up")],
        [lambda name, m: name.count(".") == 1],
    ],
)
def test_selectors(selector):
    assert regions(fxstruct.mark(Stack(2), selector)) == ["layers.0", "layers.1"]


AUTO = {
    "decoder": (llama, ["model.layers.0", "model.layers.1"]),
    "encoder-decoder": (
        lambda: hf.T5Model(hf.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=2)),
        ["encoder.block.0", "encoder.block.1", "decoder.block.0", "decoder.block.1"],
    ),
    "staged": (
        lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])),
        ["encoder.stages.0.layers.0", "encoder.stages.1.layers.0", "encoder.stages.1.layers.1"],
    ),
    "u-net": (lambda: UNet((8, 8)), ["down.0", "down.1", "up.0"]),
    "torch's own": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2),
        ["layers.0", "layers.1"],
    ),
}


@pytest.mark.parametrize(("build", "expected"), AUTO.values(), ids=AUTO)
def test_auto_finds_the_repeated_blocks(build, expected):
    assert regions(fxstruct.mark(build())) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regions": ["layers.0", "layer.*"]}, r"'layer\.\*' matches no module.*Did you mean 'layers\.\*'"),
        ({"regions": [nn.Conv2d]}, "Conv2d"),
        ({"regions": ["layers"]}, r"never called. Use 'layers\.\*'"),
        ({"regions": [3]}, "3 is not a selector"),
        ({"keep": "matmuls"}, "Did you mean 'matmul'"),
        ({"region": "auto"}, "no option 'region'. Did you mean 'regions'"),
    ],
)
def test_a_bad_choice_is_named_and_changes_nothing(options, message):
    model = Stack(2)
    with pytest.raises(fxstruct.Error, match=message):
        fxstruct.mark(model, **options)
    assert not regions(model)


def test_a_region_that_cannot_save_memory_warns_once():
    model = fxstruct.mark(Stack(2))
    with pytest.warns(fxstruct.MemoryUseWarning, match="torch.func") as caught:
        for _ in range(2):
            torch.func.grad(lambda x: model(x).loss)(rows(2))
    assert len(caught) == 1


def test_a_shared_weight_that_changes_before_backward_gives_the_plain_gradients():
    model, plain = twins(Stack(1))
    fxstruct.mark(model).share_memory()
    for each in (model, plain):
        each.layers[0].norm.requires_grad_(False)  # so autograd does not save the next weight
        torch.manual_seed(1)
        loss = each(rows(2)).loss
        with torch.no_grad():
            each.layers[0].up.weight.add_(1)
        loss.backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, plain)))


@pytest.mark.parametrize("how", ["mark", "deepcopy", "decorator", "checkpoint"])
def test_one_models_warning_does_not_silence_anothers(how):
    decorated = fxstruct.region(type("Decorated", (Layer,), {}))
    first = Stack(2, decorated) if how == "decorator" else Stack(2)
    if how in ("mark", "deepcopy"):
        fxstruct.mark(first)

    def warnings_of(model):
        call = functools.partial(fxstruct.checkpoint, model) if how == "checkpoint" else model
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
                call(rows(2)), call(rows(2))
        return len(caught)

    assert warnings_of(first) == 1
    assert warnings_of(fxstruct.mark(Stack(2)) if how == "mark" else copy.deepcopy(first)) == 1


def test_a_marked_model_compiles_under_a_default_device():
    run = torch.compile(fxstruct.mark(Stack(2)), backend=fxstruct.backend(compiler="eager"), fullgraph=True)
    with torch.device("cpu"):
        loss = run(rows(2)).loss
    assert backward_ops(loss)["gelu"] == 2


def test_a_diffusers_unet_peaks_no_higher_than_with_its_own_checkpointing():
    model, peer = twins(
        pytest.importorskip("diffusers").UNet2DConditionModel(
            block_out_channels=(32, 32),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=8,
        )
    )
    peer.enable_gradient_checkpointing()
    batch = torch.randn(4, 4, 32, 32), 0, torch.randn(4, 3, 8)
    ours, theirs = (
        peak_bytes(lambda m=m: m(*batch).sample.sum().backward()) for m in (fxstruct.mark(model), peer)
    )
    assert ours <= 1.05 * theirs


INSTALLERS = {"mark": fxstruct.region, "limit": lambda module: fxstruct.limit(module, "64MiB")}


@pytest.mark.parametrize("install", INSTALLERS.values(), ids=INSTALLERS)
def test_a_forward_that_is_patched_later_is_the_one_that_runs(install):
    patched = type("Patched", (nn.Linear,), {})
    layer, x = install(patched(4, 4)), torch.randn(2, 4)
    patched.forward = lambda self, x: 100 * nn.Linear.forward(self, x)
    torch.testing.assert_close(layer(x), 100 * nn.Linear.forward(layer, x))


@pytest.mark.parametrize("order", [("mark", "limit"), ("limit", "mark")])
def test_a_mark_and_a_limit_both_survive_a_pickle_and_both_come_off(order):
    layer = Layer()
    for name in order:
        INSTALLERS[name](layer)
    loaded = pickle.loads(pickle.dumps(layer))
    assert type(loaded) is type(layer) and is_region(loaded)
    assert type(fxstruct.unmark(loaded)) is Layer


class Scaled(Layer):
    def forward(self, x, *, power=2, **unused):
        return super().forward(x) / sqrt(x.size(-1))


def test_marks_keep_types_and_act_once_for_marked_instances_only():
    before = inspect.unwrap(Scaled.forward)
    base, derived, plain = fxstruct.region(Layer()), fxstruct.region(Scaled()), Scaled()
    assert (type(base), type(derived)) == (Layer, Scaled)
    assert [backward_ops(layer(rows(2)).sum())["gelu"] for layer in (base, derived, plain)] == [1, 1, 0]
    fxstruct.unmark(derived)
    assert Scaled.forward is before


def test_a_replica_runs_its_own_weights():
    layer, x = fxstruct.region(nn.Linear(4, 4)), torch.randn(2, 4)
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.eye(4), None
    torch.testing.assert_close(replica(x), x)


@pytest.mark.filterwarnings("ignore::fxstruct.MemoryUseWarning")
@pytest.mark.parametrize("is_marked", [False, True])
def test_tools_that_read_a_forward_see_the_modules_own(is_marked):
    x, marked = rows(2), [fxstruct.region(each) for each in (Scaled(), Layer(), nn.Linear(1, 1))]
    scaled, layer = marked[:2] if is_marked else (Scaled(), Layer())
    linear = fxstruct.region(nn.Linear(32, 7)) if is_marked else nn.Linear(32, 5)  # TorchScript caches types
    torch.testing.assert_close(torch.fx.symbolic_trace(scaled)(x), scaled(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(scaled))(x), scaled(x))
    torch.testing.assert_close(torch.jit.script(linear)(x), linear(x))
    torch.testing.assert_close(torch.jit.trace(layer, x)(x), layer(x))
    torch.testing.assert_close(torch.compile(scaled, backend="eager", fullgraph=True)(x), scaled(x))


def test_a_mark_outlives_a_class_that_torch_gave_the_module():
    layer = fxstruct.region(nn.utils.parametrizations.weight_norm(Layer().up))
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    modes = []
    with mock.patch.object(nn.functional, "linear") as linear:
        linear.side_effect = lambda *_: modes.append(torch._C._len_torch_dispatch_stack())
        layer(rows(2))
    assert type(layer) is nn.Linear and modes == [1]


def test_marking_works_after_a_library_has_replaced_the_forward_of_a_class():
    patched = type("Patched", (Layer,), {"forward": lambda self, x: x})
    earlier = fxstruct.region(patched())
    patched.forward = lambda self, x: Layer.forward(self, x)
    for layer in (patched(), earlier):
        assert backward_ops(fxstruct.region(layer)(rows(2)).sum())["gelu"] == 1
