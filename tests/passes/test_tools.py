"""Torch's own tools, before and after the passes. Each is compared with the same tool on the plain graph."""

import copy
import io
import warnings

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.split_module import split_module
from torch.fx.passes.tools_common import legalize_graph
from torch.testing import assert_close

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._context import context
from fxstruct.passes import mark_regions, outline_regions
from tests.helpers import WIDTH, Layer, backward_ops, rows

pytestmark = pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")

BLOCKS = "blocks.*"


class Net(nn.Module):
    def __init__(self, depth=3, block=Layer):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(block() for _ in range(depth)))

    def forward(self, x):
        return self.blocks(x)


def exported(model, x, **options):
    return torch.export.export(model, (x,), **options).module()


def outlined(graph, **options):
    return outline_regions(mark_regions(graph, BLOCKS, **options))


def trained(model, x):
    model.zero_grad(), torch.manual_seed(0)
    (output := model(x)).float().square().mean().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    return output.detach(), gradients, dict(model.named_buffers())


def peak(model, x):
    model.zero_grad()
    return peak_bytes(lambda: trained(model, x))


def recomputed(run, x, name="gelu"):
    return backward_ops(run(x).float().sum())[name]


@pytest.mark.parametrize("order", ["before", "after", "between"])
def test_quantization_aware_training(order):
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    from torchao.quantization.pt2e import move_exported_model_to_eval
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    def prepared(graph):
        config = xnnpack.get_symmetric_quantization_config(is_qat=True)
        return pt2e.prepare_qat_pt2e(graph, xnnpack.XNNPACKQuantizer().set_global(config))

    x = rows(1024)
    plain, graph = (exported(Net(6, lambda: Layer(nn.Dropout(0.1))), x) for _ in range(2))
    plain = prepared(plain)
    graph = {
        "before": lambda: outlined(prepared(graph)),
        "after": lambda: prepared(outlined(graph)),
        "between": lambda: outline_regions(prepared(mark_regions(graph, BLOCKS))),
    }[order]()
    for _ in range(2):
        assert_close(trained(graph, x), trained(plain, x))
    assert peak(graph, x) < 0.5 * peak(plain, x)
    assert_close(*(move_exported_model_to_eval(pt2e.convert_pt2e(each))(x) for each in (graph, plain)))


class UnderAutocast(Net):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.blocks(x)


class UnderGradMode(Net):
    def forward(self, x):
        with torch.no_grad():
            scale = x.abs().mean()
            with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16):
                return self.blocks(x / scale)


class MixedLayer(Layer):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = self.middle(self.up(x))
        return x + self.down(hidden.float())


@pytest.mark.parametrize("by_mark", [False, True])
@pytest.mark.parametrize("make", [UnderAutocast, UnderGradMode, lambda: Net(block=MixedLayer)])
def test_the_passes_enter_subgraphs_and_leave_the_exported_program_alone(make, by_mark):
    x = rows(8)
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(fxstruct.mark(make(), BLOCKS) if by_mark else make(), (x,))
    graph = (outline_regions if by_mark else outlined)(program.module())
    assert_close(trained(graph, x), trained(exported(make(), x), x))
    assert [recomputed(each, x) for each in (graph, program.module(), fxstruct.unmark(graph))][1:] == [0, 0]
    assert recomputed(outlined(graph), x) == 3


def test_passes_that_find_nothing_say_so():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8))
    with pytest.warns(fxstruct.MemoryUseWarning, match=r"'0\.linear1' marks nothing"):
        graph = mark_regions(fx.symbolic_trace(model), "0.linear1", model=model)
    with pytest.warns(fxstruct.MemoryUseWarning, match="found no labels"):
        outline_regions(graph)


def saved_and_loaded(model, x):
    torch.export.save(torch.export.export(model, (x,)), buffer := io.BytesIO())
    return torch.export.load(io.BytesIO(buffer.getvalue())).module()


TRACERS = {
    "symbolic_trace": lambda model, x: fx.symbolic_trace(model),
    "export": exported,
    "strict export": lambda model, x: exported(model, x, strict=True),
    "saved": saved_and_loaded,
    "decomposed": lambda model, x: torch.export.export(model, (x,)).run_decompositions().module(),
}


@pytest.mark.parametrize("keep", [None, "middle", torch.ops.aten.gelu])
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_marks_become_labels_with_a_warning(trace, keep):
    x = rows(8)
    with pytest.warns(fxstruct.MemoryUseWarning, match="outline_regions") as caught:
        graph = trace(fxstruct.mark(Net(), keep=keep), x)
    assert sum(warning.category is fxstruct.MemoryUseWarning for warning in caught) == 1
    assert_close(trained(outline_regions(graph), x), trained(Net(), x))
    assert "region_blocks_2" in graph.code and recomputed(graph, x) == (0 if keep else 3)


SOURCES = {
    "outlined": lambda x: outlined(fx.symbolic_trace(Net())),
    "transform": lambda x: fxstruct.transform(Net(), (x,), regions=BLOCKS),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_graph_with_regions_is_traced_exported_compiled_and_scripted(source):
    x = rows(8)
    graph, expected = source(x), trained(Net(), x)
    traced = [fx.symbolic_trace(root) for root in (graph, nn.Sequential(graph))]
    with pytest.warns(fxstruct.MemoryUseWarning, match="outline_regions"):
        again = exported(graph, x)
    compiled = torch.compile(graph, backend="aot_eager")
    for each in (*traced, outline_regions(again), compiled):
        assert_close(each(x), expected[0])
        assert recomputed(each, x) == 3
    assert_close(torch.jit.script(fxstruct.unmark(graph))(x), expected[0])
    assert recomputed(graph, x) == 0


def test_unmark_gives_back_the_plain_graph():
    graph = outlined(fx.symbolic_trace(Net()), keep="middle")
    with pytest.raises(fxstruct.TraceError, match="unmark"):
        torch.jit.script(graph)
    plain = fx.symbolic_trace(Net())
    assert (fxstruct.unmark(graph).code, repr(graph)) == (plain.code, repr(plain))


@pytest.mark.parametrize("run", [lambda graph, x: graph(x), lambda graph, x: fx.Interpreter(graph).run(x)])
def test_a_region_ends_when_one_of_its_nodes_fails(run):
    graph = outlined(fx.symbolic_trace(Net()))
    with pytest.raises(RuntimeError, match="normalized_shape") as failure:
        run(graph, torch.ones(2, 3))
    assert failure.traceback and context.recording is None
    assert recomputed(lambda x: run(graph, x), rows(8)) == 3


def in_pairs(graph):
    places = {node: place // 2 for place, node in enumerate(graph.graph.nodes)}
    return split_module(graph, graph, places.get)


@pytest.mark.parametrize("part", [in_pairs, legalize_graph])
def test_a_pass_that_parts_the_markers_is_reported(part):
    x, graph = rows(8), part(outlined(fx.symbolic_trace(Net())))
    graph.recompile()
    with pytest.warns(fxstruct.MemoryUseWarning, match="parted its markers"):
        assert_close(graph(x), Net()(x))
    assert_close(fxstruct.unmark(graph)(x), Net()(x))


def test_a_transform_never_changes_its_model():
    model, x = Net(), rows(8)
    before, graph = repr(model), fxstruct.transform(model, (x,), regions=BLOCKS)
    graph.delete_all_unused_submodules(), graph.delete_submodule("blocks.1")
    graph.add_submodule("blocks.0.extra", nn.Tanh())
    with graph.graph.inserting_before(output := graph.graph.output_node()):
        output.args = (graph.graph.call_module("blocks.0.extra", output.args),)
    graph.recompile()
    assert repr(model) == before
    for each in (graph, copy.deepcopy(graph)):
        assert_close([each(x), each(x[:4])], [Net()(x).tanh(), Net()(x[:4]).tanh()])


class Effects(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.unused = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.total, self.last = nn.Buffer(torch.zeros(WIDTH)), nn.Buffer(torch.zeros(WIDTH))

    def forward(self, x):
        self.norm(x), self.unused(x.expand(2, -1, -1).transpose(0, 1)), nn.functional.dropout(x)
        self.total += x.detach().mean(0)
        self.last = x.detach().sum(0)
        (hidden := x * self.norm.weight).register_hook(torch.neg)
        hidden[0] = 1
        nn.functional.relu(hidden, inplace=True)
        with torch.no_grad():
            scale = hidden.mean()
        return hidden * scale * torch.rand_like(x)


@pytest.mark.parametrize("duplicate", [lambda graph: graph, copy.deepcopy, fx.symbolic_trace])
def test_dead_code_elimination_keeps_a_transforms_effects(duplicate):
    x = rows(8)
    graph = duplicate(fxstruct.transform(Net(2, Effects), (x,), regions=BLOCKS))
    assert "linear" in graph.code
    graph.graph.eliminate_dead_code(), graph.recompile()
    assert "linear" not in graph.code
    assert_close(trained(graph, x), trained(Net(2, Effects), x))
