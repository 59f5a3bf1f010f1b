"""The clusters that a job file's ``[cluster]`` table can name."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sepdask.cluster.launch.batch import BatchSpec
from sepdask.cluster.launch.mpi import MpiSpec
from sepdask.cluster.launch.queues import SYSTEMS
from sepdask.cluster.launch.spec import ClusterSpec, LocalSpec, SchedulerSpec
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
    spec = _KINDS[kind]
    if unknown := [key for key in table if key not in spec.model_fields]:
        raise InputError("\n".join(_why_unknown(key, kind) for key in unknown))
    try:
        return spec.model_validate(table | {"kind": kind}, context=folder.absolute())
    except ValidationError as error:
        faults = (f"cluster.{fault['ctx']['error']}" for fault in error.errors())
        raise InputError("\n".join(faults)) from None


def _why_unknown(key: str, kind: str) -> str:
    known = list(_KINDS[kind].model_fields)
    close = get_close_matches(key.lower(), known, n=1)
    others = [name for name, spec in _KINDS.items() if key in spec.model_fields]
    return (
        f"cluster.{key} is not a key of kind = {kind!r}, which takes {', '.join(known[1:])}."
        + (f" Did you mean {close[0]!r}?" if close else "")
        + (f" It belongs to kind {', '.join(others)}." if others else "")
    )
