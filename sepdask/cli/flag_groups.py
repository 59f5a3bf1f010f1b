"""Flags that always go together, declared once and taken by a command as one parameter."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Option

from sepdask.cli.options import (
    Axes,
    Level,
    Memory,
    Scheduler,
    VoxelSize,
    Workers,
    parse_size,
    parse_voxel_size,
)


@dataclass(frozen=True)
class ImageFlags:
    """How to read an image."""

    axes: Axes = None
    level: Level = None
    voxel_size: VoxelSize = None

    def keywords(self) -> dict[str, Any]:
        return asdict(self) | {"voxel_size": parse_voxel_size(self.voxel_size)}


@dataclass(frozen=True)
class JobFlags:
    """How to lay out an OME-Zarr output, and how to run the job that writes it."""

    chunk: Annotated[str | None, Option(metavar="Z,Y,X", help="The output's chunks.")] = None
    shard: Annotated[str | None, Option(metavar="Z,Y,X", help="The output's files.")] = None
    block: Annotated[str | None, Option(metavar="Z,Y,X", help="One task's work.")] = None
    ome_version: Annotated[
        str | None,
        Option(
            metavar="0.4|0.5", help="OME-Zarr version: 0.5, or 0.4 (no shards) for older viewers."
        ),
    ] = None
    workers: Workers = None
    scheduler: Scheduler = None
    memory: Memory = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a sepdask output.")] = False
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and write nothing.")] = False
    part: Annotated[
        str | None,
        Option(metavar="I/N", help="Do part I (from 0) of N. Then run once more without this."),
    ] = None

    def keywords(self) -> dict[str, Any]:
        given = asdict(self)
        shapes = {
            name: parse_size(f"--{name}", given[name]) for name in ("chunk", "shard", "block")
        }
        return given | shapes | {"progress": True}


def with_groups_spread(command: Callable[..., None]) -> Callable[..., None]:
    """``command`` as Typer must see it, with a parameter for each flag of its groups."""
    parameters = signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if is_dataclass(p.annotation)
    }

    def spread() -> Iterator[Parameter]:
        for own in parameters:
            flags = signature(own.annotation).parameters.values() if own.name in groups else [own]
            yield from (flag.replace(kind=Parameter.KEYWORD_ONLY) for flag in flags)

    @wraps(command)
    def gathering(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field.name: flags.pop(field.name) for field in fields(group)})
        command(**flags)

    gathering.__signature__ = Signature(list(spread()))  # type: ignore[attr-defined]
    gathering.__annotations__ = {flag.name: flag.annotation for flag in spread()}
    return gathering
