"""Find out before training, not after, that the model cannot be saved."""

from collections.abc import Iterable
from pathlib import Path

from sepdask.errors import InputError, OutputExistsError
from sepdask.storage.local import is_writable_folder


def check_model_destination(out: str | Path, inputs: Iterable[str], *, overwrite: bool) -> None:
    # Imported here, so that help is quick.
    from sepdask.filters.archive import check_url_for_saving, located
    from sepdask.storage.access import is_within

    target = located(out)
    for item in inputs:
        if (
            target.resolve().is_relative_to(Path(item).expanduser().resolve())
            if isinstance(target, Path)
            else is_within(target.text, item)
        ):
            raise InputError(f"--out is {out}, which is the input {item} or lies inside it.")
    if isinstance(target, Path):
        _check_folder(out, target.resolve())
    else:
        check_url_for_saving(target)
    if not target.exists():
        return
    if not _is_a_model(str(target)):
        raise OutputExistsError(
            f"{out} exists and is not a sepdask model, so it is never replaced. "
            "Choose another name."
        )
    if not overwrite:
        raise OutputExistsError(f"{out} exists. Choose another name, or give --overwrite.")


def _check_folder(out: str | Path, target: Path) -> None:
    if target.is_dir():
        raise InputError(f"--out is {out}, a folder. Give the name of the model's file.")
    if not target.parent.is_dir():
        raise InputError(f"--out is {out}, but there is no folder {target.parent}. Make it first.")
    if not is_writable_folder(target.parent):
        raise InputError(f"--out is {out}, but the folder {target.parent} cannot be written to.")


def _is_a_model(path: str) -> bool:
    from sepdask.models.loading import load_model

    try:
        load_model(path)
    except InputError:
        return False
    return True
