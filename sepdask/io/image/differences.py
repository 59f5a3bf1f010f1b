"""Say in words how two fingerprints of a job, or of an image, differ."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from sepdask.errors import JobError

CHUNK_FILES, CHUNK_PROBES, GEOMETRY_FROM = "chunk_files", "chunk_versions", "geometry_from"
"""Keys of an input's fingerprint. The first release wrote only `CHUNK_PROBES`."""

_DIGEST = re.compile(r"[0-9a-f]{16,}")
_MAX_SHOWN = 80
_IMAGE_FIELDS = {
    "location": "path",
    "axes": "axis order",
    "shape": "shape",
    "dtype": "data type",
    "scale": "voxel size",
    "units": "unit",
    "origin": "origin",
}


class InputChangedError(JobError):
    """An input changed while a job was reading it."""


class SuspectResultsError(InputChangedError):
    """An input changed, and results that were already stored may have been made from the change."""


def changed(name: object, reason: str, *, is_suspect: bool) -> InputChangedError:
    """The error for an input that changed during a job."""
    return (SuspectResultsError if is_suspect else InputChangedError)(
        f"{name} changed while it was being read: {reason}. If that was an accident, put it back "
        "as it was and run the job again. Otherwise wait until nothing writes to it, and start "
        "again with --overwrite (overwrite=True)."
    )


def differences(
    recorded: Mapping[str, Any], current: Mapping[str, Any], *, finished: bool = False
) -> list[str]:
    """Return a phrase, such as "its image pixels have changed (...)", for each difference.

    ``finished`` says that the ``recorded`` fingerprint is that of a finished output.
    """
    return list(_differences(recorded, json.loads(json.dumps(current)), "", finished))


def _differences(old: Any, new: Any, within: str, finished: bool) -> Iterator[str]:
    for key in {**new, **old}:
        before, now, name = old.get(key), new.get(key), f"{within}{key}"
        if before == now:
            continue
        if _is_image(before) and _is_image(now):
            # The first release left out geometry that it read from some files. An unfinished
            # output's pyramid follows from the voxel size, so only its origin may be unknown.
            is_older = GEOMETRY_FROM not in before and now.get(GEOMETRY_FROM) == "file"
            unknown = ["origin", *(["scale", "units"] if finished else [])] if is_older else []
            yield from (f"its {name} {text}" for text in image_differences(before, now, unknown))
        elif isinstance(before, dict) and isinstance(now, dict):
            yield from _differences(before, now, f"{name} ", finished)
        elif key == "findings":
            yield "its stored estimates are damaged, or belong to another job"
        elif _is_digest(before) and _is_digest(now):
            yield f"its {name} was replaced by a different one"
        else:
            yield f"its {name} was {_shown(before)} and is now {_shown(now)}"


def image_differences(old: Any, new: Any, may_be_unknown: Any = ()) -> list[str]:
    """Return a phrase for each difference, to follow an input's name.

    Fields that ``may_be_unknown`` are compared only along the axes for which ``old`` has them.
    """

    def differs(key: str) -> bool:
        if key in may_be_unknown:
            return not (old.get(key) or {}).items() <= (new.get(key) or {}).items()
        return old.get(key) != new.get(key)

    found = [
        f"{words} was {_field(key, old)} and is now {_field(key, new)}"
        for key, words in _IMAGE_FIELDS.items()
        if differs(key)
    ]
    if old.get("location") != new.get("location"):  # and so everything else differs too
        return found[:1]
    if text := _chunk_change(old, new):
        return [*found, f"pixels have changed ({text})"]
    found += _pixel_changes(old["pixels"], new["pixels"], may_be_unknown)
    if old.get("files", {}).keys() != new.get("files", {}).keys():
        found += ["files are other ones"]
    for name, before in old.get("files", {}).items():
        if (now := new.get("files", {}).get(name)) not in (None, before):
            found += [f"files have changed ({name}: {_file_change(before, now)})"]
    return found


def _pixel_changes(old: Any, new: Any, may_be_unknown: Any) -> Iterator[str]:
    if old == new:
        return
    if "coarse" in old and "coarse" in new:
        yield from image_differences(old["coarse"], new["coarse"], may_be_unknown)
        return
    (old_view, old), (new_view, new) = _without_views(old), _without_views(new)
    for key in {**old_view, **new_view}:
        if (before := old_view.get(key, "all")) != (now := new_view.get(key, "all")):
            yield f"{'channel' if key == 'channels' else key} was {before} and is now {now}"
    if old != new or old_view == new_view:
        yield f"pixels have changed ({_file_change(old, new)})"


def _without_views(pixels: Any) -> tuple[dict[str, Any], Any]:
    """The region and channels that were picked, and the fingerprint of what they were part of."""
    view: dict[str, Any] = {}
    while "of" in pixels:
        for key in pixels.keys() - {"of"}:
            view[key] = f"{view[key]} of {pixels[key]}" if key in view else pixels[key]
        pixels = pixels["of"]
    return view, pixels


def _chunk_change(old: Any, new: Any) -> str | None:
    """Describe how the chunks differ, comparing only what both runs could list."""
    if old["pixels"].get("array") != new["pixels"].get("array"):
        return None
    for name, before in old.get(CHUNK_FILES, {}).items():
        if (now := new.get(CHUNK_FILES, {}).get(name)) in (None, before):
            continue
        where = "" if old.get("location") else f" in {name}"
        if before["count"] == now["count"]:
            return f"chunk files{where} were rewritten or replaced"
        counts = (f"{'at least ' * each['is_sample']}{each['count']:,}" for each in (before, now))
        return f"the number of chunk files{where} went from {' to '.join(counts)}"
    for key, before in old.get(CHUNK_PROBES, {}).items():
        if (now := new.get(CHUNK_PROBES, {}).get(key)) not in (None, before):
            verb = "added" if before == "absent" else "deleted" if now == "absent" else "rewritten"
            return f"the chunk {key} was {verb}"
    return None


def _file_change(old: Any, new: Any) -> str:
    """Explain two different fingerprints of readers."""
    if old.keys() != new.keys():
        return "they are stored in another way"
    if "parts" in old and old["parts"].keys() == new["parts"].keys():
        for name, before in old["parts"].items():
            if before != (now := new["parts"][name]):
                pair = before, now
                reasons = image_differences(*pair) if _is_image(now) else [_file_change(*pair)]
                return f"in part {name}, {'; '.join(reasons)}"
    for key in ("array", "dataset"):
        if old.get(key) != new.get(key):
            return f"they were read from {old[key]}, and now from {new[key]}"
    if "file" in old or "files" in old:
        before, now = (each.get("files") or [each.get("file")] for each in (old, new))
        if len(before) != len(now):
            return f"the number of files went from {len(before)} to {len(now)}"
        sizes = [sum(version[0] for version in each) for each in (before, now)]
        what = "the file" if len(now) == 1 else "a file"
        if sizes[0] != sizes[1]:
            return f"{what} was rewritten: the size went from {sizes[0]:,} to {sizes[1]:,} bytes"
        return f"{what} was rewritten, or its modification time was changed"
    by_key = {
        "array": "the array's metadata or chunk files were rewritten",
        "slices": "slices were added, removed, renamed or rewritten",
        "dask_name": "the dask array is computed in another way",
    }
    return next((by_key[key] for key in by_key if key in old), "they have other values")


def _field(key: str, image: Any) -> str:
    value = image.get(key)
    if key == "location":
        return value or "none (an array)"
    if key == "axes":
        return "".join(sorted(value, key=value.get))
    if isinstance(value, dict):
        return ", ".join(f"{axis}={each}" for axis, each in value.items()) or "not given"
    return " x ".join(map(str, value)) if isinstance(value, list) else str(value)


def _is_image(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("pixels"), dict)


def _is_digest(value: Any) -> bool:
    return isinstance(value, str) and bool(_DIGEST.fullmatch(value))


def _shown(value: Any) -> str:
    if value is None:
        return "not given"
    if isinstance(value, dict) or _is_digest(value):
        return "given"
    text = repr(value)
    return text if len(text) <= _MAX_SHOWN else f"{text[:30]}...{text[-47:]}"
