"""What the names that files give to their axes mean."""

import re
from collections.abc import Sequence

from sepdask.errors import InputError
from sepdask.geometry import Shape, axis_letter
from sepdask.io.image.axes import may_be_depth

# Several measurements of the same voxel, which are read as channels.
_CHANNEL_LIKE = re.compile(
    r"(ch|channel|colou?r|rgba?|sample|band|component|wavelength|lambda|λ|spectr(um|al)"
    r"|emission|excitation|lifetime|phase|polari[sz]ation)s?"
)
_SYNONYMS = {"t": "frame|time_?point", "y": "row|height", "x": "col|column|width"}


def is_channel_like(name: object) -> bool:
    """Whether an axis of this name counts measurements of one voxel, as wavelengths do."""
    return axis_letter(name) == "c" or bool(_CHANNEL_LIKE.fullmatch(str(name).lower()))


def standard_names(declared: Sequence[object], shape: Shape) -> list[str | None]:
    """Return a letter of ``tczyx`` for each axis that has one, and None for an unnamed axis.

    Any other axis, such as positions or angles, keeps its name, so that it is never taken for z.
    """
    words = ["" if name in (None, "?") else str(name).lower() for name in declared]
    names = [None if may_be_depth(word) else axis_letter(word) or word for word in words]
    has_plane = bool({"y", "x"} & set(names))  # then a row or a column could be either
    synonyms = {"t": _SYNONYMS["t"]} if has_plane else _SYNONYMS
    for i, name in enumerate(names):
        if name is None or axis_letter(name) or shape[i] == 1:
            continue
        meant = (key for key, words in synonyms.items() if re.fullmatch(f"({words})s?", name))
        letter = "c" if is_channel_like(name) else next(meant, None)
        if letter in names and letter and shape[names.index(letter)] == 1:
            names[names.index(letter)] = "single"
        if letter and letter not in names:
            names[i] = letter
    if any(names) and not has_plane:  # the last axes that have no letter are y and x
        others = [i for i, name in enumerate(names) if not axis_letter(name)]
        for i, letter in zip(others[::-1], [a for a in "xy" if a not in names], strict=False):
            names[i] = letter
    unnamed = [i for i, name in enumerate(names) if name is None and shape[i] > 1]
    if len(unnamed) == 1 and any(names) and "z" not in names:
        names[unnamed[0]] = "z"
    return names


def series_axes(names: Sequence[str | None] | None, shape: Shape) -> list[int]:
    """Return the axes along which separate images lie, such as positions, tiles and angles."""
    if not names or len(names) != len(shape) or not {"y", "x"} <= set(map(axis_letter, names)):
        return []
    others = (i for i, name in enumerate(names) if not (axis_letter(name) or may_be_depth(name)))
    return [i for i in others if shape[i] > 1]


def refuse_series(
    stored_name: str, names: Sequence[str | None], shape: Shape, is_path: bool
) -> None:
    """Refuse an array that has `series_axes`, and say how to pick one of its images."""
    if not (axes := series_axes(names, shape)):
        return
    counts = " and ".join(f"{shape[i]} along {names[i]}" for i in axes)
    pick = f"Add the number of one to the path, as in {stored_name}/0"
    raise InputError(
        f"{stored_name} is not one image: it holds {counts}. "
        f"{pick if is_path else 'Select one first'}; or, if such an axis is t, c or z, name all "
        f"{len(shape)} in stored order with axes= or --axes."
    )
