"""Every way into a limited model: calls with no gradients, calls of its parts, and other methods."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._runtime.monitor import MemoryMonitor
from tests.helpers import WIDTH, Layer, Stack, llama, rows, twins

MIB = 2**20
pytestmark = pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")


class Classifier(nn.Module):
    """Its logits take 32 MiB for 2,048 rows."""

    def __init__(self):
        super().__init__()
        self.backbone, self.head = Stack(6), nn.Linear(WIDTH, 4096)

    def forward(self, x, labels=None):
        logits = self.head(self.backbone(x).hidden)
        return logits if labels is None else F.cross_entropy(logits, labels)


def batch(count=2048):
    return rows(count), torch.randint(4096, (count,))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("budget", [{"budget": "12MiB"}, {"total": "13MiB"}])
def test_an_evaluation_fits_after_small_ones(mode, budget):
    model, plain = twins(Classifier())
    fxstruct.limit(model, **budget)
    with mode():
        for count in (4, 4, 2048, 4, 2048):
            data, found = batch(count), []
            assert peak_bytes(lambda: found.append(model(*data))) <= 12 * MIB  # noqa: B023
            torch.testing.assert_close(found[0], plain(*data))


def test_a_call_that_was_small_is_tiled_once_the_optimizer_has_taken_the_room():
    model, data = Classifier(), batch(256)  # its logits take 4 MiB, and their loss as much
    model.ballast = nn.Parameter(torch.zeros(2 * MIB))
    optimizer = torch.optim.Adam(fxstruct.limit(model, total="42MiB").parameters())
    with torch.no_grad():
        assert peak_bytes(lambda: model(*data)) > 8 * MIB
    (model(*batch(8)) + model.ballast.sum()).backward()
    optimizer.step()
    with torch.no_grad():
        assert peak_bytes(lambda: model(*data)) < 6 * MIB


def test_an_evaluation_that_fits_is_not_tiled():
    model = fxstruct.limit(Classifier(), "100MiB")
    with torch.no_grad():
        assert all(type(model(rows())) is torch.Tensor for _ in range(2))


def test_an_evaluation_that_cannot_fit_warns_once():
    model = fxstruct.limit(Classifier(), "12MiB", defer=False)
    with pytest.warns(fxstruct.MemoryUseWarning, match="64.. MiB.* no gradients") as caught, torch.no_grad():
        for _ in range(2):
            model(*batch())
    assert len(caught) == 1


def test_an_evaluation_leaves_room_for_a_cache():
    class Caching(Classifier):
        def forward(self, x, labels):
            cache = [(x := layer(x)).repeat(1, 16) for layer in self.backbone.layers]
            return F.cross_entropy(self.head(x), labels), cache

    model, data = fxstruct.limit(Caching(), "34MiB"), (rows(), torch.zeros(2048, dtype=torch.long))
    model.head = nn.Linear(WIDTH, 1024)  # 8 MiB, which would fit without the cache's 24
    with torch.no_grad():
        assert peak_bytes(lambda: model(*data)) <= 34 * MIB


def test_a_reference_pass_in_the_midst_of_a_step_is_part_of_it():
    model, data = fxstruct.limit(Classifier(), "14MiB"), batch()
    for _ in range(4):
        loss = model(*data)
        with torch.no_grad():
            reference = model(*data)
        (loss - reference).exp().backward()
        model.zero_grad()
        assert 0 < fxstruct.plan_of(model).measured_peak_bytes <= 14 * MIB


def test_generation_measures_only_its_first_calls(monkeypatch):
    model, plain = twins(llama().eval())
    opened, original = [], MemoryMonitor.__init__
    monkeypatch.setattr(MemoryMonitor, "__init__", lambda *call: opened.append(1) or original(*call))
    prompt, options = torch.randint(3, 64, (2, 8)), {"min_new_tokens": 40, "max_new_tokens": 40}
    assert fxstruct.limit(model, "8MiB").generate(prompt, **options).equal(plain.generate(prompt, **options))
    assert 0 < len(opened) <= 3


def test_torchs_encoder_keeps_its_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, WIDTH), torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        assert fxstruct.limit(encoder, "8MiB")(x, src_key_padding_mask=padding).equal(expected)


def test_the_backend_tiles_an_evaluation_that_would_not_fit():
    model, plain = twins(Classifier())
    model.compile(backend="fxstruct", options={"budget": "12MiB", "compiler": "eager"}, dynamic=True)
    with torch.no_grad():
        for count in (8, 2048):
            data = batch(count)
            torch.testing.assert_close(model(*data), plain(*data))
        assert peak_bytes(lambda: model(*data)) <= 12 * MIB


def backbone_and_head(model, x, labels):
    return F.cross_entropy(model.head(model.backbone(x).hidden), labels)


def block_by_block(model, x, labels):
    for layer in model.backbone.layers:
        x = layer(x)
    return F.cross_entropy(model.head(x), labels)


@pytest.mark.parametrize("clone", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("run", [backbone_and_head, block_by_block])
def test_calls_of_parts_are_one_step(run, clone):
    model, plain = twins(Classifier())
    model, data = clone(fxstruct.limit(model, "12MiB")), batch()
    run(plain, *data).backward()
    for _ in range(3):
        model.zero_grad()
        run(model, *data).backward()
        assert 0 < fxstruct.plan_of(model).measured_peak_bytes <= 12 * MIB
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
    with torch.no_grad():
        assert peak_bytes(lambda: run(model, *data)) <= 12 * MIB
    fxstruct.unmark(model)
    assert [(type(m), vars(m).keys()) for m in model.modules()] == [
        (type(m), vars(m).keys()) for m in plain.modules()
    ]


def test_layers_keep_their_exact_class_while_only_the_model_is_called():
    model = fxstruct.limit(nn.Sequential(nn.Linear(WIDTH, WIDTH), Layer(), Layer()), "12MiB")
    model(rows(8)).sum().backward()
    assert type(model[0]) is type(model[1].up) is nn.Linear
