"""Training under engines that shard weights, on two processes whose batches have different lengths."""

import contextlib
import functools
import importlib.util
import sys
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import fxstruct
from benchmarks.meter import peak_bytes
from tests.helpers import llama, tokens
from tests.integrations.test_distributed import torchrun

VOCABULARY, LENGTHS, STEPS, RATE = 2048, (256, 72), 5, 0.5


def new_model():
    torch.manual_seed(0)
    return llama(4, VOCABULARY, intermediate_size=256, use_cache=False)


class Fsdp:
    def __init__(self, prepare, units=lambda model: model.model.layers, **options):
        self.model, mesh = prepare(new_model()), init_device_mesh("cpu", (2,))
        for unit in (*units(self.model), self.model):
            fully_shard(unit, mesh=mesh, **options)
        self.optimizer = torch.optim.SGD(self.model.parameters(), RATE)
        self.run, self.backward = self.model, torch.Tensor.backward

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self):
        return [weight.full_tensor() for weight in self.model.parameters()]


class Zero:
    def __init__(self, prepare, stage, is_born_sharded=False, is_prepared_late=False):
        import deepspeed

        new_model()  # zero.Init undoes the decorators of a class that is imported under it

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is compiled, for a minute
        # At their defaults, these would keep a model so small gathered for good.
        freeing = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        buckets = {f"{name}_bucket_size": 20000 for name in ("reduce", "allgather", "stage3_prefetch")}
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": stage, **freeing, **buckets},
        }
        self.gathered = functools.partial(deepspeed.zero.GatheredParameters, enabled=stage == 3)
        torch.nn.functional.linear = torch._C._nn.linear  # an earlier zero.Init has left its own
        with deepspeed.zero.Init(config_dict_or_path=config) if is_born_sharded else contextlib.nullcontext():
            self.model = new_model() if is_prepared_late else prepare(new_model())
        optimizer = torch.optim.SGD(self.model.parameters(), RATE)
        self.engine, *_ = deepspeed.initialize(model=self.model, optimizer=optimizer, config=config)
        if is_prepared_late:
            prepare(self.model)
        self.run, self.backward, self.update = self.engine, self.engine.backward, self.engine.step

    def weights(self):
        with self.gathered(list(self.model.parameters())):
            return [weight.detach().clone() for weight in self.model.parameters()]


def halves_and_head(model):
    halves = (half for layer in model.model.layers for half in (layer.self_attn, layer.mlp))
    return [*halves, model.model.embed_tokens, model.lm_head]


ENGINES = {
    "FSDP2": Fsdp,
    "FSDP2, offloaded": functools.partial(Fsdp, offload_policy=CPUOffloadPolicy(pin_memory=False)),
    "FSDP2, small units": functools.partial(Fsdp, units=halves_and_head),
    "ZeRO-2": functools.partial(Zero, stage=2),
    "ZeRO-3": functools.partial(Zero, stage=3),
    "ZeRO-3, zero.Init": functools.partial(Zero, stage=3, is_born_sharded=True),
    "ZeRO-3, initialised first": functools.partial(Zero, stage=3, is_prepared_late=True),
}


def loss_inside(run, batch):
    return run(**batch).loss


def loss_outside(run, batch):
    logits = run(input_ids=batch["input_ids"]).logits
    return F.cross_entropy(logits.flatten(0, 1), F.pad(batch["labels"][:, 1:], (0, 1), value=-100).flatten())


def train(engine, prepare, loss_of=loss_inside):
    """The last weights, and the lower of the last two peaks, since gloo's thread hides some releases."""
    trainer, peaks = engine(prepare), []
    torch.manual_seed(dist.get_rank())
    batches = [tokens(2, LENGTHS[dist.get_rank()], VOCABULARY) for _ in range(STEPS)]
    for batch in batches:

        def step(batch=batch):
            trainer.backward(loss_of(trainer.run, batch))

        peaks.append(peak_bytes(step) if len(peaks) >= STEPS - 2 else step())
        trainer.update()
    weights = trainer.weights()
    with torch.no_grad():
        return [*weights, loss_of(trainer.run, batches[0])], min(peaks[-2:])


def by_function(model):
    model.gradient_checkpointing_enable()
    model._set_gradient_checkpointing(True, fxstruct.checkpoint)
    return model


def scenario(engine):
    expected, plain_peak = train(engine, lambda model: model)
    longest = torch.tensor(plain_peak)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    budget = int(0.4 * longest)  # the shorter batch fits as it is, so the ranks' plans differ

    def check(most, *way):
        results, peak = train(engine, *way)
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)
        assert peak <= most, (way, peak, most)

    with warnings.catch_warnings(action="error", category=fxstruct.MemoryUseWarning):
        for loss_of in (loss_inside, loss_outside):
            check(budget, functools.partial(fxstruct.limit, budget=budget), loss_of)
    check(0.7 * plain_peak, fxstruct.mark)
    check(plain_peak, by_function)  # ZeRO-3 is told of no block here, so each linear's result is stored


@pytest.mark.long
@pytest.mark.parametrize("name", ENGINES)
def test_training_reaches_the_plain_models_weights_in_less_memory(name):
    if "ZeRO" in name and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    torchrun("-m", "tests.integrations.test_sharding", name)


def wait_for_gloo(work, wait=dist.Work.wait):
    """Let gloo's thread drop its reference first. The profiler gets no report of what that thread frees."""
    done = wait(work)
    time.sleep(0.002)
    return done


if __name__ == "__main__":
    dist.Work.wait = wait_for_gloo
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for name in sys.argv[1:]:
        print(name, file=sys.stderr)
        scenario(ENGINES[name])
    dist.destroy_process_group()
