"""Two real processes over gloo on loopback. One launch runs every scenario, since starting is slow."""

import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fxstruct
from tests.helpers import Stack, peak, rows, step, twins

ROOT = Path(__file__).parents[2]


def torchrun(*command):
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    launch = [
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    arguments = [sys.executable, *launch, "--nproc-per-node=2", *command]
    finished = subprocess.run(
        arguments, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=420
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def ddp(model, mesh):
    dist._DEFAULT_FIRST_BUCKET_BYTES = 2**16
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)  # small, so that the graph is split


def fsdp(model, mesh):
    for layer in model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    for layer in model.layers:  # the activations between the two stay DTensors
        parallelize_module(
            layer, mesh, {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
        )
    return model


def agreed_peak(model, run, x):
    """The profiler misses a tensor that gloo's thread frees, which inflates a peak now and then."""
    lowest = torch.tensor(min(peak(model, run, x) for _ in range(3)))
    dist.all_reduce(lowest, dist.ReduceOp.MIN)
    return int(lowest)


def scenario(engine, marked, compiler, budget):
    torch.manual_seed(0)
    torch.compiler.reset()
    model, plain = twins(Stack(8))
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0 if engine is tensor_parallel else dist.get_rank())
    x = rows()
    run, plain_run = engine(fxstruct.mark(model) if marked else model, mesh), engine(plain, mesh)
    step(plain_run, x)
    plain_peak = agreed_peak(plain, plain_run, x)
    limit = int(budget * plain_peak) if budget else None
    if limit and not compiler:
        fxstruct.limit(model, limit)
    backend = fxstruct.backend(budget=limit, compiler=compiler or "eager")
    for module in (model.layers if engine is fsdp else [run]) if compiler else ():
        module.compile(backend=backend)
    for _ in range(3):
        step(run, x)
    measured = agreed_peak(model, run, x)
    assert measured <= (limit or 0.6 * plain_peak), (measured, plain_peak, backend.plans)
    step(run, x)
    step(plain_run, x)
    gradients = [
        [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in m.parameters()]
        for m in (model, plain)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    assert bool(backend.plans) == bool(compiler)
    plans = [None, None]
    # Later plans follow each rank's own measurements, which no collective depends on.
    dist.all_gather_object(plans, [plan.peak_bytes for plan in backend.plans[:1]])
    assert plans[0] == plans[1]
    if engine is tensor_parallel:
        assert collectives_in_backward(run, x) == collectives_in_backward(plain_run, x) > 0


def collectives_in_backward(run, x):
    loss = run(x).loss
    with torch.profiler.profile() as profile:
        loss.backward()
    return sum(event.name == "gloo:all_reduce" for event in profile.events())


SCENARIOS = {
    f"{engine.__name__}, {label}": (engine, *settings)
    for engine in (ddp, fsdp, tensor_parallel)
    for label, settings in {
        "regions": (True, None, None),
        "compiled regions": (True, "eager", None),
        "budget": (False, "eager", 0.58),
        "limit": (False, None, 0.58),
    }.items()
}
SCENARIOS["ddp, Inductor"] = ddp, False, "inductor", 0.58
QUICK = [
    "ddp, regions",
    "ddp, budget",
    "ddp, limit",
    "fsdp, regions",
    "fsdp, limit",
    "tensor_parallel, limit",
]
OTHERS = pytest.param([name for name in SCENARIOS if name not in QUICK], marks=pytest.mark.long)


@pytest.mark.parametrize("names", [QUICK, OTHERS], ids=["quick", "others"])
def test_gradients_match_and_memory_falls(names, tmp_path):
    torchrun("-m", "tests.integrations.test_distributed", str(tmp_path), *names)
    for rank in range(2):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert outcomes == dict.fromkeys(names, "ok"), "\n".join(outcomes.values())


def test_the_example_runs_under_torchrun():
    assert torchrun("examples/distributed.py").count("loss") == 3


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    results = {}
    for name in sys.argv[2:]:
        try:
            scenario(*SCENARIOS[name])
            results[name] = "ok"
        except Exception:
            results[name] = traceback.format_exc()
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
