"""A folder that keeps one image's strokes, the model that they give, and any unfinished run."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

import locket

from sepdask.errors import InputError, without_credentials
from sepdask.io.image.opening import as_image
from sepdask.io.readers.folders import is_pattern
from sepdask.models.loading import load_model
from sepdask.models.model import Model
from sepdask.storage.local import (
    atomic_write,
    check_creatable,
    expand_path,
    file_destination,
    is_writable_folder,
    make_folder,
)
from sepdask.viewer.strokes import Strokes

SUFFIX = ".project"
_RECORD, _VERSION = "sepdask-project.json", 1
_JOB = """\
# Run it with: sepdask run {name}
version = 1
inputs = {image}

[[steps]]
run = "segment"
{keys}

# Without this table, the job runs on the machine that starts it.
# [cluster]
# kind = "slurm"
# jobs = 4
# workers_per_job = 8
# memory = "2GiB"
# walltime = "1h"
"""


def is_project(path: str | Path) -> bool:
    return os.path.isfile(expand_path(path) / _RECORD)  # noqa: PTH113 (Path's may raise)


def recorded_image(folder: str | Path) -> tuple[str, dict[str, Any]]:
    """A project's image, and the options with which it is read."""
    record = _read_record(folder := absolute(folder))
    source = record["image"]
    return source if "://" in source else str(absolute(folder / source)), record["reading"]


def suggested_folder(source: str) -> Path:
    """A name like the image's, in the current folder, or at home if that cannot be written."""
    name = Path(source.partition("?")[0]).name.partition(".")[0]
    folder = Path.cwd() if is_writable_folder(Path.cwd()) else Path.home()
    return folder / ((re.sub(r"[^\w -]", "", name) or "image") + SUFFIX)


def absolute(path: str | Path) -> Path:
    return Path(os.path.normpath(expand_path(path).absolute()))


class Project:
    """Opens the project in ``folder``, or makes one there, for the image at ``source``.

    ``reading`` holds `open_image`'s options. One window at a time may have a project open.
    """

    def __init__(self, folder: str | Path, source: str, reading: dict[str, Any]) -> None:
        self.folder = absolute(folder)
        self.source = source if "://" in source else str(absolute(source))
        self.reading = {key: value for key, value in reading.items() if value is not None}
        self.image = as_image(self.source, **self.reading)
        self._record = self._checked_record()
        make_folder(self.folder)
        self._lock = locket.lock_file(self.folder / "lock", timeout=0)
        try:
            self._lock.acquire()
        except locket.LockError:
            raise InputError(f"{self.folder} is open in another window. Close that one.") from None
        try:
            self._note()
            self.strokes = Strokes(self.folder / "strokes.ome.zarr", self.image)
            self._note(image=self._portable_source(), reading=self.reading)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.release()

    def learned(self) -> tuple[Model | None, str | None]:
        """The latest model, and the digest of the strokes that it was trained on."""
        path = self.folder / "model.sepdask"
        return (load_model(path), self._record.get("learned")) if path.exists() else (None, None)

    def keep_model(self, model: Model, digest: str) -> None:
        model.save(self.folder / "model.sepdask")
        self._note(learned=digest)

    @property
    def unfinished(self) -> dict[str, Any] | None:
        """The ``out`` and ``overwrite`` of a run that began and did not end."""
        return self._record.get("run")

    def begin_run(self, model: Model, out: str, overwrite: bool) -> None:
        """Keep the run's own model, so that it can be resumed after more painting."""
        model.save(self.folder / "run.sepdask")
        self._note(run={"out": without_credentials(out), "overwrite": overwrite})

    def model_of_run(self) -> Model:
        return load_model(self.folder / "run.sepdask")

    def end_run(self) -> None:
        self._note(run=None)

    def write_job(self, path: str | Path, model: Model, out: str) -> Path:
        """Write a job file that segments the image, and beside it a copy of the model."""
        file = file_destination(path, "job file", (".toml",))
        if "://" not in self.source and is_pattern(Path(self.source)) and "*" in self.source:
            raise InputError(
                f"A job file would take each match of {self.source} for an image of its own. "
                "Make them one image with `sepdask convert`, and open that."
            )
        # Named by its content, so that it replaces no other model, nor that of a running job.
        copy = file.with_name(f"{file.stem}-{model.fingerprint()[:8]}.sepdask")
        model.save(copy)
        places = {"model": copy.name, "out": _seen_from(file.parent, out)}
        keys = {key: re.sub("[{}]", r"\g<0>\g<0>", place) for key, place in places.items()}
        text = _JOB.format(
            name=_toml(file.name),
            image=_toml(_seen_from(file.parent, self.source)),
            keys="\n".join(f"{k} = {_toml(v)}" for k, v in (keys | self.reading).items()),
        )
        with atomic_write(file) as draft:
            draft.write_text(text, encoding="utf-8")
        return file

    def _checked_record(self) -> dict[str, Any]:
        if not is_project(self.folder):
            folder = self.folder
            if folder.is_file() or (folder.is_dir() and {*os.listdir(folder)} - {"lock"}):  # noqa: PTH208
                raise InputError(f"{folder} exists, and is not a project. Choose a new folder.")
            if folder.is_relative_to(self.source):
                raise InputError(f"{folder} would lie inside the image. Choose another folder.")
            check_creatable(folder, "project")
            return {"version": _VERSION, "image": self._portable_source(), "reading": self.reading}
        before, _ = recorded_image(self.folder)
        is_same = os.path.realpath(before) == os.path.realpath(without_credentials(self.source))
        # An image that is gone may have been moved. The strokes' shape is checked later.
        if not is_same and ("://" in before or Path(before).exists()):
            raise InputError(
                f"{self.folder} holds strokes on {before}, not on {self.image.name}. Choose "
                "another folder."
            )
        record = _read_record(self.folder)
        is_alike = json.dumps(record["reading"], sort_keys=True) == json.dumps(
            self.reading, sort_keys=True
        )
        return record if is_alike else record | {"learned": None}

    def _portable_source(self) -> str:
        """Relative if the image is near, so that the two can be moved together."""
        if "://" not in self.source and Path(self.source).is_relative_to(self.folder.parent):
            return f"../{Path(self.source).relative_to(self.folder.parent).as_posix()}"
        return without_credentials(self.source)

    def _note(self, **changes: Any) -> None:
        record = self._record | changes
        with atomic_write(self.folder / _RECORD) as draft:
            draft.write_text(json.dumps(record, indent=2), encoding="utf-8")
        self._record = record


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        if record["version"] != _VERSION:
            raise InputError(f"{folder} was made by a newer sepdask. Upgrade to open it.")
        return record | {"image": str(record["image"]), "reading": dict(record["reading"])}
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise InputError(f"{folder / _RECORD} is damaged: {error!r}.") from None


def _seen_from(folder: Path, place: str) -> str:
    """A place for a job file in ``folder``, which others may read, and may move with its data."""
    if "://" in place:
        return without_credentials(place)
    path = absolute(place)
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()


def _toml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
