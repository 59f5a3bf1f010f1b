"""Which inputs a job has today."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from sepdask.batch.paths import anchored, identity, is_url, tidy
from sepdask.batch.reading import JobFile
from sepdask.errors import InputError, MissingInputError
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.state import holds_output
from sepdask.storage.locations import Url, locate
from sepdask.storage.patterns import WILDCARD, glob_paths, glob_urls

# What S3, Google and Azure call the time of an object.
_TIME_KEYS = ("LastModified", "mtime", "last_modified")


def find_inputs(job: JobFile) -> dict[str, str | None]:
    """Each input once, in order, with the reason if it cannot be run.

    A pattern that gives no input stands for itself, with that as the reason.
    """
    matches: dict[str, list[str]] = {}
    problems: dict[str, str] = {}
    named: set[str] = set()
    for entry in job.inputs:
        prefix, pattern = anchored(entry, job.folder)
        whole = tidy(prefix + pattern)
        matches[whole] = []
        try:
            if _is_literal(whole, pattern):
                named.add(whole)
                matches[whole] = [whole]
            else:
                matches[whole] = sorted(map(tidy, _expand(prefix, pattern)))
        except (InputError, OSError) as error:
            problems[whole] = f"It cannot be listed: {error}"
    ours = _used_by_steps(job, [item for items in matches.values() for item in items]) - named
    by_identity: dict[str, str] = {}
    for whole, items in matches.items():
        kept = [item for item in items if item not in ours]
        if not kept:
            but = " but the job's own outputs and masks" if items else ""
            problems.setdefault(whole, f"It matches nothing{but}. Check the pattern and the disk.")
        for item in kept:
            by_identity.setdefault(_identity_and_name(item), item)
    inputs = list(by_identity.values())
    if not inputs:
        lines = [f"{pattern}: {problem}" for pattern, problem in problems.items()]
        raise MissingInputError("\n  ".join(["The job has no inputs:", *lines]))
    return dict.fromkeys(inputs) | _clashes(job, inputs) | problems


def _identity_and_name(location: str) -> str:
    """Two links to one image are two inputs, since each is expected to give its own output."""
    folder, _, name = location.rpartition("/")
    return f"{identity(folder or '/')}/{name}"


def _is_literal(whole: str, pattern: str) -> bool:
    """What exists is taken as it is written, since names such as 'well [2].tif' are common."""
    place = locate(whole)
    is_web = isinstance(place, Url) and place.is_web
    return is_web or not WILDCARD.search(pattern) or ("*" not in pattern and place.exists())


def _expand(prefix: str, pattern: str) -> Iterable[str]:
    if is_url(pattern):
        return glob_urls(pattern)
    return glob_paths(Path(prefix or "/"), Path(pattern.lstrip("/")).parts)


def _used_by_steps(job: JobFile, matches: list[str]) -> set[str]:
    """The ``matches`` that are outputs or companions, or else each run would feed the next."""
    places = [place for step in job.steps for place in step.places.values()]
    used = {
        _identity_and_name(filled)
        for match in matches
        for place in places
        if (filled := place.fill(match)) != match
    }
    outs = [step.places["out"] for step in job.steps]

    def is_orphan(match: str) -> bool:
        """An output whose input has gone."""
        with suppress(InputError):
            fits = any(out.fits(match) and out.fill(match) != match for out in outs)
            return fits and holds_output(OutputFolder.at(match))
        return False

    return {match for match in matches if _identity_and_name(match) in used or is_orphan(match)}


def _clashes(job: JobFile, inputs: list[str]) -> dict[str, str]:
    """Inputs that would share an output, or whose output would be inside another."""
    writers = defaultdict(list)
    for item in inputs:
        for step in job.steps:
            writers[identity(step.places["out"].fill(item))].append(item)
    taken = {identity(item) for item in inputs} | writers.keys()
    problems = {}
    for out, items in writers.items():
        around = (out[: slash.start()] for slash in re.finditer("/", out))
        outer = next((place for place in around if place in taken), None)
        for item in items:
            if outer is not None:
                problems[item] = f"Its output {out} would be inside {outer}. Change out."
            elif len(items) > 1:
                other = next((each for each in items if each != item), "another of its steps")
                problems[item] = (
                    f"Its output {out} is also that of {other}. Rename one, or make out tell "
                    "them apart with {name} or {parent}."
                )
    return problems


def seconds_unchanged(location: str) -> float:
    """Since any file of an input was last written."""
    path = locate(location)
    if isinstance(path, Url):
        return time.time() - _last_upload(path)
    inside = (Path(top, name) for top, _, names in os.walk(path) for name in (".", *names))
    try:
        # Copying tools set the time of modification back, but cannot do so to that of change.
        return time.time() - max(file.stat().st_ctime for file in (path, *inside))
    except FileNotFoundError:
        if not path.exists():
            raise MissingInputError(f"{path} does not exist.") from None
        return 0.0  # a copying tool has just renamed its temporary file


def _last_upload(url: Url) -> float:
    if url.is_web:
        raise InputError(f"min_age cannot be used for {url}, as its files cannot be listed.")
    objects = url.request(lambda fs: fs.find(url.text, detail=True)).values()
    times: list[datetime] = [found[key] for found in objects for key in _TIME_KEYS if key in found]
    if not times:
        raise MissingInputError(f"{url} does not exist.")
    return max(times).timestamp()
