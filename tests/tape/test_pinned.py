"""How much host memory `offload=True` takes, under containers and launchers."""

import types

import pytest

from fxstruct._tape import pinned

GIB = 2**30


@pytest.fixture
def share(monkeypatch):
    """The GiB that are taken on a host with 512 free, given its files and its environment."""
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=512 * GIB))
    for name in pinned._RANK_COUNTS.split():
        monkeypatch.delenv(name, raising=False)

    def taken(files, **environment):
        monkeypatch.setattr(pinned, "_read", lambda path: str(files.get(path.as_posix(), "")))
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return pinned._default_host_bytes.__wrapped__() / GIB

    return taken


def test_a_limit_on_a_parent_group_counts_less_what_is_in_use(share):
    job = {"max": 64 * GIB, "high": "max", "current": 24 * GIB, "stat": f"anon 1\ninactive_file {8 * GIB}"}
    files = {f"/sys/fs/cgroup/job/memory.{name}": text for name, text in job.items()}
    files |= {"/proc/self/cgroup": "0::/job/step", "/sys/fs/cgroup/job/step/memory.max": "max"}
    assert share(files) == 24


def test_the_first_version_of_cgroups(share):
    files = {"/proc/self/cgroup": "5:cpu:/a\n4:memory:/docker/a"}
    assert share(files | {"/sys/fs/cgroup/memory/memory.limit_in_bytes": 16 * GIB}) == 8


@pytest.mark.parametrize(
    "environment",
    [{"LOCAL_WORLD_SIZE": "8", "SLURM_TASKS_PER_NODE": "1"}, {"SLURM_TASKS_PER_NODE": "4,8(x16)"}],
)
def test_a_nodes_ranks_share_it(share, environment):
    assert share({}, **environment) == 32
