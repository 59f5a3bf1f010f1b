"""Flags that several commands share, and the parsing of their values."""

from collections.abc import Callable
from typing import Annotated, TypeVar

from typer import Argument, Option

from sepdask.errors import InputError

Number = TypeVar("Number", int, float)

Image = Annotated[str, Argument(metavar="IMAGE", help="Path or URL of the image.")]
Out = Annotated[str, Option(metavar="OUT.ome.zarr", help="The OME-Zarr to write.")]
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
Seed = Annotated[int, Option(metavar="S", help="Seed of every random choice.")]
Zero = Annotated[
    str | None,
    Option(metavar="background|unlabelled|instances", help="What 0 means in the labels."),
]
TraceUnits = Annotated[
    str | None, Option(metavar="voxels|micrometres", help="The units of SWC traces.")
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]


def parse_numbers(flag: str, text: str, kind: Callable[[str], Number], rule: str) -> list[Number]:
    """``"64,128,128"`` as a list. ``rule`` says what the flag must be."""
    try:
        return [kind(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{flag} is {text!r}, but must be {rule}.") from None


def parse_voxel_size(text: str | None) -> tuple[float, ...] | None:
    rule = "micrometres with commas between, as in 2,0.5,0.5"
    return None if text is None else tuple(parse_numbers("--voxel-size", text, float, rule))


def parse_channel(text: str | None) -> list[str] | None:
    """``"DAPI,2"`` as a list. Only the image can tell whether digits are a name or an index."""
    return None if text is None else [part.strip() for part in text.split(",")]


def parse_size(flag: str, text: str | None) -> int | tuple[int, ...] | None:
    """One number for every axis, or one for each."""
    if text is None:
        return None
    sizes = parse_numbers(flag, text, int, "whole numbers with commas between, as in 16,64,64")
    return sizes[0] if len(sizes) == 1 else tuple(sizes)


def parse_offset(text: str) -> list[float] | None:
    """A trace may be shifted by part of a voxel."""
    if text == "auto":
        return None
    rule = "auto, or voxels with commas between, as in 0,64,64"
    numbers = parse_numbers("--offset", text, float, rule)
    return [int(number) if number.is_integer() else number for number in numbers]
