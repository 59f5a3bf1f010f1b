"""The types of the fields that several jobs have."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from sepdask.errors import one_of, whole_number
from sepdask.jobs.declaration import values
from sepdask.jobs.declaration.parameters import Option

if TYPE_CHECKING:
    from distributed import Client as Client

    from sepdask.filters.banks import Bank as Bank
    from sepdask.models.model import Model as Model
else:  # these are slow to import
    Client = Bank = Model = Any

_DTYPES = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
_DTYPES += ["float16", "float32", "float64"]


def _load_model(path: str) -> object:
    from sepdask.models.loading import load_model

    return load_model(path)


def load_saved(path: str) -> object:
    from sepdask.models.loading import load

    return load(path)


def _check_channel(name: str, value: Any) -> Any:
    return value if isinstance(value, str) else whole_number(name, value, minimum=0)


StrPath = str | os.PathLike[str]

ImageInput = Annotated[Any, Option("PATH", place="input")]
"""A path, a URL or an array."""
ImageInputs = Annotated[Any, Option("PATH", place="input", is_repeated=True)]
"""One `ImageInput`, or a list of them."""
Masks = Annotated[Any, Option("PATH", place="input", is_repeated=True, flag="--mask")]
ModelInput = Annotated[Model | StrPath, Option("FILE", place="input", load=_load_model)]
ZarrOutput = Annotated[StrPath, Option("OUT.ome.zarr", place="output")]
TableOutput = Annotated[StrPath | None, Option("FILE", place="output")]

Shape = Annotated[
    int | Sequence[int] | None,
    Option("Z,Y,X", parse=values.parse_shape, toml=values.one_or_list(whole_number)),
]
Channels = Annotated[
    int | str | Sequence[int | str] | None,
    Option(
        "C[,C...]",
        parse=values.parse_channels,
        is_repeated=True,
        toml=values.one_or_list(_check_channel),
    ),
]
Box = Annotated[str | Sequence[slice] | None, Option("Z0:Z1,Y0:Y1,X0:X1", toml=str)]
DType = Annotated[Any, Option("TYPE", toml=lambda name, value: one_of(name, value, _DTYPES))]
Threshold = Annotated[float | None, Option("P", check=values.check_threshold)]
ClassValue = Annotated[int | None, Option("V", minimum=0)]
Count = Annotated[int | None, Option("N", minimum=1)]
Seed = Annotated[int, Option("S", minimum=0)]

Zero = Literal["background", "unlabelled", "instances"] | None
TraceUnits = Literal["voxels", "micrometres"] | None
Offsets = Annotated[
    Any,
    Option(
        "Z,Y,X|auto",
        parse=values.parse_offsets,
        is_repeated=True,
        flag="--offset",
        toml=values.one_or_list(values.check_number),
    ),
]
