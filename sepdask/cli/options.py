"""Flags that several commands share, and the parsing of their values."""

from typing import Annotated

from typer import Option

from sepdask.errors import InputError

Axes = Annotated[
    str | None,
    Option(metavar="LETTERS", help="The stored axes, from t, c, z, y and x, such as zyx."),
]
Level = Annotated[int | None, Option(metavar="N", help="Pyramid level to read; 0 is the finest.")]
VoxelSize = Annotated[
    str | None,
    Option(metavar="Z,Y,X", help="Voxel size in micrometres, in place of what the file declares."),
]
Channel = Annotated[
    str | None,
    Option(metavar="C[,C...]", help="The channels to use, by name or by index from 0."),
]
RegionFlag = Annotated[
    str | None,
    Option("--region", metavar="Z0:Z1,Y0:Y1,X0:X1", help="Only this box, in voxels."),
]
Workers = Annotated[
    int | None, Option(metavar="N", help="Start N single-threaded worker processes here.")
]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run on the Dask scheduler at this address, or in this file."),
]
Memory = Annotated[
    str | None, Option(metavar="SIZE", help="Memory of each worker started here, such as 2GiB.")
]
Chunk = Annotated[str | None, Option(metavar="Z,Y,X", help="The output's chunks.")]
Shard = Annotated[str | None, Option(metavar="Z,Y,X", help="The output's files.")]
Block = Annotated[str | None, Option(metavar="Z,Y,X", help="One task's work.")]
OmeVersion = Annotated[
    str | None,
    Option(metavar="0.4|0.5", help="OME-Zarr version: 0.5, or 0.4 (no shards) for older viewers."),
]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan, and write nothing.")]
Part = Annotated[
    str | None,
    Option(metavar="I/N", help="Do part I (from 0) of N. Then run once more without this."),
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]


def parse_sizes(flag: str, text: str | None) -> tuple[int, ...] | None:
    """``"64,128,128"`` as a tuple."""
    if text is None:
        return None
    try:
        return tuple(int(part) for part in text.split(","))
    except ValueError:
        raise InputError(
            f"{flag} is {text!r}, but must be whole numbers with commas between, as in 16,64,64."
        ) from None


def parse_voxel_size(text: str | None) -> tuple[float, ...] | None:
    """``"2,0.5,0.5"`` as a tuple."""
    if text is None:
        return None
    try:
        return tuple(float(part) for part in text.split(","))
    except ValueError:
        raise InputError(
            f"--voxel-size is {text!r}, but must be micrometres with commas between, "
            "as in 2,0.5,0.5."
        ) from None


def parse_channel(text: str | None) -> list[str] | None:
    """``"DAPI,2"`` as a list. Only the image can tell whether digits are a name or an index."""
    return None if text is None else [part.strip() for part in text.split(",")]


def parse_size(flag: str, text: str | None) -> int | tuple[int, ...] | None:
    """One number for every axis, or one for each."""
    sizes = parse_sizes(flag, text)
    return sizes[0] if sizes is not None and len(sizes) == 1 else sizes
