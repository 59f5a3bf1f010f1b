"""Find out before training, not after, that the model cannot be saved."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sepdask.errors import InputError, OutputExistsError
from sepdask.filters.archive import check_saving, located
from sepdask.jobs.train.spec import Train
from sepdask.models.loading import load_model
from sepdask.storage.access import is_within
from sepdask.storage.local import real_path
from sepdask.storage.locations import Location


def check_model_destination(spec: Train) -> None:
    """Refuse a file that cannot be written, must not be replaced, or is among the inputs."""
    assert spec.out is not None
    out, overwrite = os.fspath(spec.out), spec.overwrite
    target = located(out)
    if spec.checkpoint is not None and _is_same(target, located(spec.checkpoint)):
        raise InputError(f"--checkpoint and --out are both {out}. Give each its own file.")
    for item in _paths_in([spec.images, spec.labels, spec.masks]):
        if (
            real_path(target).is_relative_to(real_path(item))
            if isinstance(target, Path)
            else is_within(target.text, item)
        ):
            raise InputError(f"--out is {out}, which is the input {item} or lies inside it.")
    check_saving(target)
    if not target.exists():
        return
    if not _is_a_model(str(target)):
        raise OutputExistsError(
            f"{out} exists and is not a sepdask model, so it is never replaced. "
            "Choose another name."
        )
    if not overwrite:
        raise OutputExistsError(f"{out} exists. Choose another name, or give --overwrite.")


def _is_a_model(path: str) -> bool:
    try:
        load_model(path)
    except InputError:
        return False
    return True


def _is_same(one: Location, other: Location) -> bool:
    if isinstance(one, Path) and isinstance(other, Path):
        return real_path(one) == real_path(other)
    return one == other


def _paths_in(given: Any) -> Iterator[str]:
    if isinstance(given, list | tuple):
        for item in given:
            yield from _paths_in(item)
    elif isinstance(given, str | os.PathLike):
        yield os.fspath(given)
