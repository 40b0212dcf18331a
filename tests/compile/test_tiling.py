"""What the planner tiles and defers, and that the step then fits."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._tiling.deferred import DeferredTensor
from tests.helpers import assert_same_training, llama, peak, tokens, twins
from tests.tiling import jobs
from tests.tiling.jobs import assert_same, outcome

VOCABULARY, LENGTH = 2048, 512
LOGITS = 4 * VOCABULARY * LENGTH


def compiled(model, budget, compiler="eager", dynamic=False, **options):
    backend = fxstruct.backend(budget=budget, compiler=compiler, **options)
    return torch.compile(model, backend=backend, dynamic=dynamic), backend.plans


def language_model(**options):
    return llama(1, VOCABULARY, use_cache=False, tie_word_embeddings=True, **options)


def batch():
    return tokens(4, LENGTH // 4, VOCABULARY)


@pytest.mark.parametrize(
    "job", [jobs.Tied, jobs.Preference, jobs.Distilled, jobs.Transducer, jobs.Messages, jobs.Contrastive]
)
def test_a_job_fits_half_of_its_widest_tensor(job, device):
    with torch.device(device):
        model = job(3)
        inputs = model.inputs()
    budget = model.widest_bytes(*inputs) // 2
    run, plans = compiled(model, budget)
    assert_same(model, run, inputs)
    assert peak_bytes(lambda: outcome(model, run, inputs), device) <= budget
    assert plans[-1].tiled


@pytest.mark.real_gpu
def test_inductor_fuses_a_tile_and_keeps_the_budget(device):
    with torch.device(device):
        model = jobs.SoftCapped(3)
        inputs = model.inputs(2, 64)
    budget = model.widest_bytes(*inputs) // 2
    run, _ = compiled(model, budget, "inductor")
    assert_same(model, run, inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert peak_bytes(lambda: outcome(model, run, inputs), device) <= budget
    with torch.profiler.profile() as profile:
        outcome(model, run, inputs)
    assert not {"aten::tanh", "aten::_log_softmax", "aten::_softmax"} & {
        event.name for event in profile.events()
    }


def test_no_block_ends_inside_a_long_chain_on_the_logits(monkeypatch):
    monkeypatch.setattr("fxstruct._config.SMALLEST_TILED_BLOCK", 1024)  # the result of a tiled one is whole
    sizes = {"hidden_size": 32, "intermediate_size": 96, "head_dim": 8, "num_hidden_layers": 2}
    config = hf.Gemma2Config(vocab_size=VOCABULARY, use_cache=False, **sizes)
    model, plain = twins(hf.Gemma2ForCausalLM(config).bfloat16())
    (run, plans), inputs = compiled(model, "min", defer=True), tokens(16, LENGTH // 16, VOCABULARY)
    assert_same_training(model, run, plain, tolerance=2e-2, **inputs)
    assert peak(model, run, **inputs) <= LOGITS and plans[-1].tiled


@pytest.mark.parametrize("padding", [None, 5])
def test_a_tied_embedding_adds_its_rows_to_the_heads_gradient(padding):
    model = jobs.Tied(12)
    model.embedding.padding_idx = padding
    ids = torch.randint(9, (2, 64))
    run, plans = compiled(model, "min")
    assert_same(model, run, (ids, ids))
    assert plans[-1].tiled


def test_a_graph_that_was_first_seen_small_is_tiled_when_it_grows():
    model = jobs.Shifted()
    inputs = model.inputs(2, 500)
    run, _ = compiled(model, model.widest_bytes(*inputs) // 2, dynamic=True)
    assert_same(model, run, model.inputs(2, 5))
    assert_same(model, run, inputs)
    assert peak_bytes(lambda: outcome(model, run, inputs)) <= model.widest_bytes(*inputs) // 2


def test_one_tiled_graph_serves_other_sizes():
    model = jobs.Shifted(3)
    budget = model.widest_bytes(*model.inputs()) // 2
    run, plans = compiled(model, budget, dynamic=True)
    for inputs in (model.inputs(3, 67), model.inputs(3, 65)):
        assert_same(model, run, inputs)
        assert peak_bytes(lambda: outcome(model, run, inputs)) <= budget  # noqa: B023
    assert len(plans) == 1


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_float_that_changes_between_steps_is_tiled_with_its_chain(compiler):
    class Tempered(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.shift, self.temperature = torch.nn.Linear(16, VOCABULARY), 0.5, 2.0

        def forward(self, x, labels):
            return F.cross_entropy(self.head(x + self.shift) / self.temperature, labels)

    model = Tempered()
    run, plans = compiled(model, LOGITS // 2, compiler, dynamic=True)
    inputs = torch.randn(LENGTH, 16), torch.randint(VOCABULARY, (LENGTH,))
    assert_same(model, run, inputs)
    model.temperature = 0.7
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(model, run, inputs)
        assert peak_bytes(lambda: outcome(model, run, inputs)) <= LOGITS // 2
    assert plans[-1].tiled


def test_a_later_plan_takes_the_floats_that_dynamo_made_constant():
    class Normed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head = torch.nn.LayerNorm(16), torch.nn.Linear(16, VOCABULARY)

        def forward(self, x, labels):
            return F.cross_entropy(self.head(self.norm(x)), labels)

    model = Normed()
    run, plans = compiled(model, LOGITS // 2, dynamic=True)
    for rows in (8, LENGTH):
        assert_same(model, run, (torch.randn(rows, 16), torch.randint(VOCABULARY, (rows,))))
        assert bool(plans[-1].tiled) == (rows == LENGTH)


def test_logits_are_deferred_only_where_the_budget_would_be_refused():
    model, plain = twins(language_model())
    inputs = batch()
    run, plans = compiled(model, 1.0)
    assert type(run(**inputs).logits) is torch.Tensor and not plans[-1].deferred
    run, plans = compiled(model, LOGITS * 3 // 4)
    assert_same_training(model, run, plain, **inputs)
    assert peak(model, run, **inputs) <= LOGITS * 3 // 4
    assert "1 x 4.0 MiB in" in str(plans[-1]) and "1 x 4.0 MiB" in plans[-1].deferred
    assert plans[-1].baseline_peak_bytes > 3 * LOGITS

    output, expected = run(**inputs), plain(**inputs)
    assert isinstance(output.logits, DeferredTensor) and type(output) is type(expected)
    for owner, result in ((model, output), (plain, expected)):
        owner.zero_grad()
        (result.loss + result.logits.square().mean()).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
    torch.optim.SGD(model.parameters(), lr=10.0).step()
    torch.testing.assert_close(output.logits.detach().clone(), expected.logits.detach())


def test_a_loss_outside_the_graph_is_tiled_too():
    model, plain = twins(language_model())
    ids = batch()["input_ids"]
    run, _ = compiled(model, LOGITS, defer=True)

    def step(forward):
        F.cross_entropy(forward(ids).logits.flatten(0, 1), ids.flatten()).backward()

    step(run), step(plain)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
    model.zero_grad()
    assert peak_bytes(lambda: step(run)) <= LOGITS


def test_mlps_are_tiled_last_and_inside_regions():
    model, plain = twins(language_model(intermediate_size=1024))
    inputs = batch()
    run, plans = compiled(fxstruct.mark(model, "model.layers.*"), "min", defer=True)
    assert_same_training(model, run, plain, **inputs)
    assert [line.split(" in ")[0] for line in plans[-1].tiled] == ["1 x 2.0 MiB", "1 x 4.0 MiB"]
    assert peak(model, run, **inputs) < 4 * 1024 * LENGTH


def test_a_budget_that_the_plain_step_fits_tiles_nothing():
    model = jobs.Shifted(3)
    inputs = model.inputs()
    assert fxstruct.explain(model, inputs, budget="1GiB", compiler="eager").tiled == ()


class Centred(jobs.Shifted):
    def loss(self, logits, ids, labels):
        return super().loss(logits - logits.median(-1, keepdim=True).values, ids, labels)


class Returned(jobs.Shifted):
    def loss(self, logits, ids, labels):
        return super().loss(logits, ids, labels), logits


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        (Centred, {}, r"could not be tiled, because median.*test_tiling\.py:\d+"),
        (Returned, {"defer": False}, "could not be tiled, because the caller, without defer=True"),
        (jobs.Shifted, {"tile": False}, "cannot be met"),
    ],
)
def test_a_refusal_names_what_stopped_tiling(job, options, message):
    model = job(3)
    inputs = model.inputs()
    with pytest.raises(fxstruct.BudgetError, match=message):
        fxstruct.explain(model, inputs, budget=model.widest_bytes(*inputs) // 2, compiler="eager", **options)


@pytest.mark.parametrize("options", [{"tile": 4}, {"defer": "yes"}, {"tile": False, "defer": True}])
def test_bad_options_are_refused(options):
    with pytest.raises(fxstruct.OptionError, match=next(iter(options))):
        fxstruct.backend(**options)


def test_a_graph_that_is_only_a_head_defers_its_output():
    head, x, labels = torch.nn.Linear(16, VOCABULARY), torch.randn(LENGTH, 16), torch.arange(LENGTH)
    run, plans = compiled(lambda x: head(x).log_softmax(-1), LOGITS // 2)
    found, expected = (outcome(head, lambda x, f=f: F.cross_entropy(f(x), labels), [x]) for f in (run, head))
    torch.testing.assert_close(found, expected)
    assert plans[-1].deferred


def test_an_output_is_made_whole_under_code_that_has_no_hash():
    head, x = torch.nn.Linear(16, VOCABULARY), torch.randn(LENGTH, 16)
    run, _ = compiled(lambda x: head(x), LOGITS // 2)

    def read():
        return run(x).clone().numpy(force=True)

    read.__code__ = read.__code__.replace(co_consts=(*read.__code__.co_consts, {}))  # as Dynamo's may have
    torch.testing.assert_close(torch.from_numpy(read()), head(x))


def test_a_dropout_that_is_first_met_on_fakes_scales_as_the_plain_one():
    head, x = torch.nn.Linear(16, VOCABULARY), torch.randn(LENGTH, 16)

    def loss(x):
        return F.dropout(head(x), 0.37).square().mean()  # a rate that no other test has used

    run, plans = compiled(loss, LOGITS)
    found, expected = ((torch.manual_seed(0), outcome(head, f, [x]))[1] for f in (run, loss))
    torch.testing.assert_close(found, expected)
    assert plans[-1].tiled
