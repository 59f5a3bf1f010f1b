"""The clusters that a job file's ``[cluster]`` table can name."""

from pathlib import Path
from typing import Any

from sepdask.cluster.launch.batch import BatchSpec
from sepdask.cluster.launch.mpi import MpiSpec
from sepdask.cluster.launch.queues import SYSTEMS
from sepdask.cluster.launch.spec import ClusterSpec, LocalSpec, SchedulerSpec
from sepdask.cluster.launch.table import Table
from sepdask.errors import InputError, one_of

__all__ = ["ClusterSpec", "parse_cluster"]

_KINDS: dict[str, type[ClusterSpec]] = {
    "local": LocalSpec,
    "scheduler": SchedulerSpec,
    **dict.fromkeys(SYSTEMS, BatchSpec),
    "mpi": MpiSpec,
}


def parse_cluster(table: dict[str, Any], folder: Path) -> ClusterSpec:
    """Check ``table``, whose paths are relative to ``folder``, without starting anything."""
    if not isinstance(table, dict):
        raise InputError(f"cluster is {table!r}, but must be a table, under the line [cluster].")
    kind = one_of("cluster.kind", table.get("kind", "local"), list(_KINDS))
    checked = Table(kind, table, folder.absolute())
    checked.refuse_unknown({name: spec.KEYS for name, spec in _KINDS.items()})
    return _KINDS[kind](checked)
