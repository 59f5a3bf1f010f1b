"""When an input was last written, to tell whether it is still arriving."""

import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from sepdask.io.readers.channels import expand_braces
from sepdask.io.readers.series import PARTIAL
from sepdask.storage.locations import Url, locate
from sepdask.storage.patterns import WILDCARD

QUIET_SECONDS = 20.0
"""How long an input must have been left alone, if the job file gives no min_age."""

# What S3, Google and Azure call the time of an object.
_TIME_KEYS = ("LastModified", "mtime", "last_modified")


def last_change(location: str) -> float:
    """The time at which any file of an image was last written. 0 if none can be found."""
    place = locate(location)
    if isinstance(place, Url) and place.is_web:
        return 0.0
    if place.exists():
        return max(
            _upload_times(place) if isinstance(place, Url) else _change_times(place), default=0.0
        )
    if parts := expand_braces(location):
        return max(map(last_change, parts))
    # It may name a part of a file or folder: a position, a dataset, or slices by a pattern.
    is_part = place.name.isdecimal() or place.name == PARTIAL or WILDCARD.search(place.name)
    whole = next((parent for parent in place.parents if parent.exists()), None)
    return last_change(str(whole)) if whole and (is_part or not whole.is_dir()) else 0.0


def _change_times(path: Path) -> Iterator[float]:
    inside = (Path(top, name) for top, _, names in os.walk(path) for name in (".", *names))
    for file in (path, *inside):
        try:
            # Copying tools set the time of modification back, but cannot do so to that of change.
            # On Windows that is the time of creation, so both are needed.
            status = file.stat()
            yield max(status.st_ctime, status.st_mtime) if os.name == "nt" else status.st_ctime
        except FileNotFoundError:  # a copying tool has just renamed its temporary file
            yield file.parent.stat().st_ctime


def _upload_times(url: Url) -> list[float]:
    objects = url.request(lambda fs: fs.find(url.text, detail=True)).values()
    times: list[datetime] = [found[key] for found in objects for key in _TIME_KEYS if key in found]
    return [time.timestamp() for time in times]
