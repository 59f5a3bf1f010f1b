"""What a model expects of an image: the naming of its axes, and the checks of its channels."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sepdask.errors import InputError, SepdaskWarning, counted
from sepdask.geometry import Shape, axis_letter
from sepdask.overlap import is_xarray

_MAX_COLOURS = 4  # an unnamed axis that is no longer may hold colours, and not slices
_MICROMETRES = {"nanometer": 1e-3, "micrometer": 1.0, "um": 1.0, "µm": 1.0, "millimeter": 1e3}
_MICROMETRES |= {"angstrom": 1e-4, "nm": 1e-3, "mm": 1e3, "centimeter": 1e4, "meter": 1e6}


@dataclass(frozen=True)
class ExpectedInput:
    """The images that a model was trained on. The fields are as in `Model`."""

    axes: str
    n_channels: int
    channels: tuple[int, ...]
    channel_names: tuple[str, ...] | None

    def check_axes(self, spatial_axes: str, name: str) -> None:
        if len(spatial_axes) < len(self.axes):
            raise InputError(
                f"{name} has the spatial axes {spatial_axes}, but the model was trained on "
                f"{self.axes}. Use a model trained on such images, or name the axes if they "
                "were misread (axes=, --axes)."
            )

    def check_channels(self, count: int, names: Sequence[str] | None, name: str) -> None:
        """Refuse an image whose number or names of channels contradict those in training."""
        remedy = (
            f"The model reads {self.describe_channels()}: choose the image's, in that order "
            "(channel= of segment, --channel)."
        )
        if count != self.n_channels:
            raise InputError(
                f"{name} has {counted(count, 'channel')}, but the model was trained on images "
                f"with {self.n_channels}. {remedy}"
            )
        if names is None or self.channel_names is None or count == 1:
            return
        found, known = (
            [n.strip().casefold() for n in each] for each in (names, self.channel_names)
        )
        differing = [c for c in self.channels if found[c] != known[c]]
        fact = f"{name} has the channels {list(names)}, but those in training were "
        fact += f"{list(self.channel_names)}. {remedy}"
        if any(known[c] in found or found[c] in known for c in differing):
            raise InputError(fact)
        if differing:
            warnings.warn(f"{fact} Until then they go by position.", SepdaskWarning, stacklevel=4)

    def describe_channels(self) -> str:
        names = self.channel_names
        listed = ", ".join(f"{c} ({names[c]})" if names else str(c) for c in self.channels)
        return f"channel{'s' * (len(self.channels) > 1)} {listed}"

    def name_axes(self, shape: Shape, axes: str | None, dims: Sequence[Any]) -> str:
        known = [axis_letter(dim) or "?" for dim in dims]
        if axes is None and {*known} & {*"zyx"}:
            missing = "z" if self.axes == "zyx" and "z" not in known else "c"
            axes = "".join(known).replace("?", missing, 1)
        if axes is not None:
            named = str(axes).lower()
            letters = set(named)
            if not (len(letters) == len(named) == len(shape) and {*"yx"} <= letters <= {*"tczyx"}):
                raise InputError(
                    f"The axes {axes!r} do not describe an image of shape {shape}. Give one "
                    "letter of tczyx for each axis, with y and x among them."
                )
            return named
        if len(shape) == len(self.axes):
            return self.axes
        if len(shape) == len(self.axes) + 1:
            first, last = shape[0] == self.n_channels, shape[-1] == self.n_channels
            if first != last:
                return "c" + self.axes if first else self.axes + "c"
        if len(shape) == 3 and self.n_channels == 1 and min(shape) > _MAX_COLOURS:
            return "zyx"
        raise InputError(
            f"The model was trained on {self.axes} images with "
            f"{counted(self.n_channels, 'channel')}, and an array of shape {shape} is not clearly "
            "one. If it is, name its axes with axes=."
        )


def channel_names_of(array: Any, dims: Sequence[Any]) -> list[str] | None:
    """The text along the first of a DataArray's ``dims``, if it has any."""
    if not (is_xarray(array) and dims[0] in array.coords):
        return None
    names = np.atleast_1d(array.coords[dims[0]]).tolist()
    return names if all(isinstance(name, str) for name in names) else None


def voxel_size_of(array: Any, dims: Sequence[Any]) -> list[float] | None:
    """In micrometres, if a DataArray has coordinates with units along all of ``dims``."""
    steps = []
    for dim in dims:
        values = array.coords[dim]
        unit = _MICROMETRES.get(str(values.attrs.get("units")))
        if unit is None or values.size < 2 or not (step := float(values[1] - values[0])):
            return None
        steps.append(unit * step)
    return steps or None
