import os

import pytest

from sepdask.cluster import resources as limits

GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """64 cores and 256 GiB, with the cgroup files that a test gives."""
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(limits, "cpu_count", lambda: 64)
    monkeypatch.setattr(limits, "MEMORY_LIMIT", 256 * GIB)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)

    def usable(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return limits.usable_cores(), limits.usable_memory() / GIB

    return usable


def test_version_2_limits_apply_from_any_level_above(machine):
    files = {
        "own": "0::/slurm/job/step",
        "slurm/job/step/memory.max": "max",
        "slurm/job/step/cpu.max": "max 100000",
        "slurm/job/memory.max": 8 * GIB,
        "slurm/cpu.max": "250000 100000",
        "slurm/other/memory.max": GIB,
    }
    assert machine(files) == (3, 8)
    assert machine({"slurm/memory.high": 6 * GIB}) == (3, 6)


def test_version_1(machine):
    files = {
        "own": "4:memory:/job/step\n2:cpu,cpuacct:/job\n1:name=systemd:/x",
        "memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
        "memory/job/memory.limit_in_bytes": 4 * GIB,
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
        "cpu/job/cpu.cfs_quota_us": 400000,
        "cpu/job/cpu.cfs_period_us": 100000,
    }
    assert machine(files) == (4, 4)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (64, 256)),
        ({"CPUS_PER_TASK": 4, "CPUS_ON_NODE": 8, "MEM_PER_CPU": 2048}, (4, 8)),
        ({"CPUS_ON_NODE": 8, "MEM_PER_NODE": 1024}, (8, 1)),
        ({"CPUS_ON_NODE": 128, "MEM_PER_NODE": 0, "CPUS_PER_TASK": ""}, (64, 256)),
    ],
)
def test_slurm(machine, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert machine({}) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_affinity():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert limits.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, before)
