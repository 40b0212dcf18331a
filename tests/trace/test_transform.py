import copy
import pickle

import pytest
import torch
import transformers as hf
from torch import fx, nn
from torch.export import Dim

import fxstruct
from fxstruct.passes import mark_regions, outline_regions, restore_outputs
from tests.cases.subclass import Tagged, tag
from tests.helpers import (
    Layer,
    Output,
    Stack,
    assert_same_training,
    backward_ops,
    llama,
    peak,
    rows,
    stateful_layer,
    step,
    tokens,
    twins,
)


def test_a_graph_module_over_the_same_state(device):
    model, plain = twins(Stack(4, stateful_layer).to(device))
    x, state = rows(device=device), torch.get_rng_state()
    graph = fxstruct.transform(model, (x,), regions="auto")
    assert isinstance(graph, fx.GraphModule) and torch.equal(state, torch.get_rng_state())
    assert list(graph.state_dict()) == list(plain.state_dict())
    assert all(a is b for a, b in zip(graph.parameters(), model.parameters(), strict=True))
    assert "self.region_layers_3(" in graph.print_readable(print_output=False)
    for mode in (True, False, True):
        assert_same_training(model, graph.train(mode), plain.train(mode), x)
    assert peak(model, graph, x, device=device) < 0.5 * peak(plain, plain, x, device=device)


def test_other_inputs_and_attributes_are_traced_again():
    model, plain = twins(Stack(2, stateful_layer))
    graph = fxstruct.transform(model, (rows(4),), regions="auto", dynamic_shapes={"x": {0: Dim("n", max=64)}})
    assert_same_training(model, graph, plain, x=rows(9))
    for either in (model, plain):
        either.layers[0].middle[1].p = 0.9
        either.layers[1].register_forward_hook(lambda module, args, output: output * 2)
    assert_same_training(model, graph, plain, rows(4))
    with pytest.raises(fxstruct.TraceError, match="is 65, but dynamic_shapes bounds n"):
        graph(rows(65))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_copies_train_on_their_own(duplicate):
    model, plain = twins(Stack(2))
    copied = duplicate(fxstruct.transform(model, (rows(4),), regions="auto"))
    assert_same_training(copied, copied, plain, rows(4))
    assert "region_layers_1" in copied.code and all(
        parameter.grad is None for parameter in model.parameters()
    )


def test_a_budget():
    model, plain = twins(Stack())
    x = rows()
    graph = fxstruct.transform(model, (x,), budget="6MiB")
    assert max(peak(model, graph, x) for _ in range(3)) <= graph.plan.budget_bytes
    assert_same_training(model, graph, plain, x)
    with pytest.raises(fxstruct.BudgetError):
        fxstruct.transform(model, (x,), budget="1MiB")


SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "llama with its cache": llama,
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=64, **SMALL)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=64, d_model=16, d_ff=16, num_layers=2, decoder_start_token_id=0)
    ),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_transformers_models(build):
    model, plain = twins(build().train())
    batch = tokens() | {"attention_mask": torch.ones(2, 16, dtype=torch.long), "output_hidden_states": True}
    graph = fxstruct.transform(model, (), batch, regions="auto")
    batch["attention_mask"][0, -5:] = 0
    assert_same_training(model, graph, plain, **batch)
    assert graph.config is model.config and graph(**batch).keys() == plain(**batch).keys()


def test_an_output_that_cannot_be_rebuilt_is_named():
    class Lazy(Layer):
        def forward(self, x):
            h = self.up(x)
            return {"later": lambda: h}

    with pytest.raises(fxstruct.Error, match=r"output\['later'\] is a function"):
        fxstruct.transform(Lazy(), (rows(2),))


def test_a_refusal_leaves_the_model_as_it_was():
    class Counting(Layer):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model = Counting(nn.BatchNorm1d(128))
    with pytest.raises(fxstruct.TraceError, match=r"changes model\.calls"):
        fxstruct.transform(model, (rows(4),))
    assert (model.calls, int(model.middle[0].num_batches_tracked)) == (0, 0)


TRACERS = {
    "symbolic_trace": lambda model, x: fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
@pytest.mark.parametrize("regions", ["auto", ["layers.*"], [Layer]])
def test_the_passes_on_a_users_own_graph(trace, regions):
    model, plain = twins(Stack())
    x = rows()
    graph = outline_regions(mark_regions(trace(model, x), regions))
    assert set(graph.state_dict()) == set(plain.state_dict())
    assert_same_training(model, graph, plain, x)
    assert peak(model, graph, x) < 0.5 * peak(plain, plain, x)

    like = {"result": Output(torch.ones(()), tag(x, 2.0)), "note": "kept"}
    restored = restore_outputs(graph, like)(x)
    assert (type(restored["result"].hidden), restored["result"].hidden.gain, restored["note"]) == (
        Tagged,
        2.0,
        "kept",
    )
    torch.testing.assert_close(restored["result"].loss, plain(x).loss)


def test_an_outlined_graph_survives_copies():
    model = Stack(4)
    graph = outline_regions(mark_regions(fx.symbolic_trace(model), "auto"))
    copied = copy.deepcopy(graph)
    step(copied, rows())
    assert peak(copied, copied, rows()) < 0.6 * peak(model, model, rows())


def test_restore_outputs_needs_as_many_tensors():
    with pytest.raises(fxstruct.StructureError, match="returns 2 distinct tensors"):
        restore_outputs(fx.symbolic_trace(Stack(1)), torch.ones(1))(rows(2))


@pytest.mark.parametrize("tool", TRACERS.values(), ids=TRACERS)
def test_the_graph_of_another_mode_is_not_traced_again(tool):
    x = rows(4)
    with_dropout, without = (fxstruct.transform(layer, (x,)).eval() for layer in (stateful_layer(), Layer()))
    with_dropout(x)
    with pytest.raises(fxstruct.TraceError, match="transform it again"):
        tool(with_dropout, x)
    torch.testing.assert_close(without(x), tool(without, x)(x))


def test_a_transform_is_transformed_again():
    model, plain = twins(Stack(2, stateful_layer))
    graph = fxstruct.transform(fxstruct.transform(model, (rows(4),), regions="auto"), (rows(4),))
    for x in (rows(4), rows(6)):
        assert_same_training(model, graph, plain, x)
    assert backward_ops(graph(x).loss)["gelu"] == 2


@pytest.mark.parametrize("is_root", [False, True])
def test_a_layer_of_torchs_that_reads_data_is_one_node(is_root):
    norm = nn.BatchNorm1d(32, momentum=None)
    model, plain = twins(norm if is_root else nn.Sequential(nn.DataParallel(Layer()), norm))
    graph = fxstruct.transform(model, (rows(4),), regions=[nn.BatchNorm1d])
    for x in (rows(4), rows(4)):
        torch.testing.assert_close([graph(x), graph.state_dict()], [plain(x), plain.state_dict()])


def test_torchs_transformer_takes_any_mask_and_keeps_its_regions():
    model, x = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0), 2), torch.randn(3, 2, 4)
    causal = nn.Transformer.generate_square_subsequent_mask(3)
    graph = fxstruct.transform(model, (x, causal), regions="layers.*")
    for mask in (causal, torch.randn(3, 3)):
        torch.testing.assert_close(graph(x, mask), model(x, mask))
    assert "region_layers_1" in graph.code


def test_a_module_whose_compiled_callee_cannot_be_traced_is_one_node():
    graphs = []
    rowwise = torch.compile(torch.vmap(torch.sin), backend=lambda graph, _: graphs.append(graph) or graph)

    class Mixing(nn.Linear):
        def forward(self, x):
            return rowwise(super().forward(x))

    model, x = nn.Sequential(Mixing(4, 4), nn.Tanh(), Mixing(4, 4)), torch.randn(3, 4)
    graph = fxstruct.transform(model, (x,), regions=[Mixing])
    assert graphs and {"0", "2"} <= {node.target for node in graph.graph.find_nodes(op="call_module")}
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), model[0].weight) for m in (graph, model)))
