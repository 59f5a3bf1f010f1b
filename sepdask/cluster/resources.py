"""The cores and memory that this process may use, and what a worker can do with its share.

Dask knows of CPU affinity, but not of SLURM. It reads memory limits only at the root of the
cgroup tree, which is right in a container and misses those of a batch job or a systemd slice.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import cloudpickle
from dask.system import cpu_count
from distributed.system import MEMORY_LIMIT

LARGEST_PLUGIN = 256 * 2**20
"""What tasks share travels as a pickle up to this size, and is scattered above it."""

RUNTIME_MEMORY = 300 * 2**20
"""What Python, Dask, zarr and numba take in a worker before any data is read."""

# By default Dask pauses a worker at 80% of its limit.
_USABLE_SHARE = 0.8
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Capacity:
    """How many tasks a cluster runs at once, and the bytes that each may hold.

    ``worker_threads`` of them share a worker, which is the caller's own process if ``in_process``.
    """

    threads: int
    task_memory: int
    worker_threads: int = 1
    in_process: bool = False
    is_memory_given: bool = True  # if not, ``task_memory`` is merely a share of the machine's

    @classmethod
    def of(cls, workers: int, threads: int, memory: int, *, in_process: bool = False) -> "Capacity":
        """Return the capacity of ``workers`` that have ``threads`` and ``memory`` bytes each."""
        spare = max(int(_USABLE_SHARE * memory) - RUNTIME_MEMORY, 0)
        return cls(workers * threads, spare // threads, threads, in_process)


def limit_for(peak: int) -> int:
    """Return the least memory limit of a worker that must hold ``peak`` bytes."""
    return math.ceil(peak / _USABLE_SHARE)


def usable_cores() -> int:
    """Return the fewest cores that CPU affinity, cgroup quotas and SLURM allow."""
    quotas = []
    for group in _cgroups("cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        if len(pair := _numbers(group / "cpu.max") or version_1) == 2:
            quotas.append(math.ceil(pair[0] / pair[1]))
    slurm = _variable("SLURM_CPUS_PER_TASK") + _variable("SLURM_CPUS_ON_NODE")
    return min([cpu_count(), *quotas, *slurm])


def usable_memory() -> int:
    """Return the fewest bytes that the machine, cgroups and SLURM allow."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [n for group in _cgroups("memory") for name in names for n in _numbers(group / name)]
    cores = _variable("SLURM_CPUS_PER_TASK") or _variable("SLURM_CPUS_ON_NODE") or [1]
    slurm = _variable("SLURM_MEM_PER_NODE") + [n * cores[0] for n in _variable("SLURM_MEM_PER_CPU")]
    return min([MEMORY_LIMIT, *limits, *(n * 2**20 for n in slurm)])


def _cgroups(controller: str) -> Iterator[Path]:
    """Return the folders of this process's cgroup and its parents, whose limits all apply."""
    for line in _text(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
        own = PurePosixPath(path.lstrip("/"))
        yield from (mount / group for group in (own, *own.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    return _positive(_text(path))


def _variable(name: str) -> list[int]:
    return _positive(os.environ.get(name, ""))


def _positive(text: str) -> list[int]:
    """Parse numbers, leaving out "max", -1 and 0, which all mean that there is no limit."""
    return [int(word) for word in text.split() if word.isdecimal() and int(word)]


def pickled_size(value: Any) -> int:
    """Return the bytes of a pickle of ``value``, without copying contiguous arrays."""
    buffers: list[Any] = []
    header = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return len(header) + sum(memoryview(buffer).nbytes for buffer in buffers)
