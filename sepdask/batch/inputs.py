"""Which inputs a job has today."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sepdask.batch.arrival import last_change
from sepdask.batch.paths import (
    IMAGE_PLACEHOLDERS,
    READING_SUFFIX,
    Input,
    anchored,
    identity,
    is_url,
    tidy,
)
from sepdask.batch.reading import JobFile
from sepdask.batch.receipts import Receipt
from sepdask.batch.steps import IMAGE
from sepdask.engine.prepared import output_state
from sepdask.engine.worker import own_attributes
from sepdask.errors import InputError, MissingInputError, without_credentials
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.state import holds_output
from sepdask.io.readers.channels import BRACES, expand_braces
from sepdask.io.readers.locations import list_images
from sepdask.storage.locations import Url, locate
from sepdask.storage.patterns import WILDCARD, glob_paths, glob_urls


@dataclass(frozen=True)
class Listing:
    """``inputs`` has each input once, in order, with the reason if it cannot be run.

    A pattern that gives no input stands for itself, with that as the reason.
    """

    job: JobFile
    inputs: dict[Input, str | None]

    def archived(self) -> list[Receipt]:
        """The receipts of the finished results whose input has been moved away."""
        return _archived(self.job, self.inputs)


def find_inputs(job: JobFile) -> Listing:
    """Expand the job's patterns, and its plates and files of several positions."""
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
        if not (kept or whole in problems or _has_archived(job, whole)):
            but = " but the job's own outputs and masks" if items else ""
            problems[whole] = f"It matches nothing{but}. Check the pattern and the disk."
        for item in kept:
            by_identity.setdefault(_identity_and_name(item), item)
    if len(problems) == len(matches) and not by_identity:
        lines = [f"{pattern}: {problem}" for pattern, problem in problems.items()]
        raise MissingInputError("\n  ".join(["The job has no inputs:", *lines]))
    inputs = [each for location in by_identity.values() for each in _images_in(job, location)]
    failed = {Input(pattern): problem for pattern, problem in problems.items()}
    return Listing(job, dict.fromkeys(inputs) | _clashes(job, inputs) | failed)


def _images_in(job: JobFile, location: str) -> list[Input]:
    """The wells and fields of a plate, or the positions of a file; or else the image itself."""
    used = {name for step in job.steps for place in step.places.values() for name in place.names}
    if not any(step.places[IMAGE].fill(Input(location)) == location for step in job.steps):
        return [Input(location)]  # the steps name something within it themselves
    try:
        images = list_images(location)
    except Exception:  # the step that reads it reports that
        return [Input(location)]
    if images == [location]:
        return [Input(location)]
    is_named_apart = used.isdisjoint(IMAGE_PLACEHOLDERS)
    length = len(location.partition("?")[0] if is_url(location) else location)
    inners = (image[length:].partition("?")[0].strip("/") for image in images)
    return [Input(location, inner, is_named_apart) for inner in inners]


def _has_archived(job: JobFile, pattern: str) -> bool:
    """Whether there are results of an input that ``pattern`` once matched."""
    folder = f"{job.folder.as_posix()}/"
    prefix = WILDCARD.split(without_credentials(pattern).removeprefix(folder))[0]
    inputs = (receipt.input.removeprefix(folder) for receipt in _archived(job, ()))
    return any(location.startswith(prefix) for location in inputs)


def _archived(job: JobFile, present: Iterable[Input]) -> list[Receipt]:
    writing = [step for step in job.steps if step.writes]
    if not writing or "input" in (out := writing[-1].places["out"]).names:
        return []
    current = {out.fill(item) for item in present}
    try:
        others = sorted(set(map(tidy, _expand(*out.as_glob()))) - current)
    except (InputError, OSError):
        return []
    return [receipt for receipt in map(_finished_receipt, others) if receipt]


def _finished_receipt(output: str) -> Receipt | None:
    """The receipt in a finished output, if the input that it names is gone."""
    with suppress(InputError):
        folder = OutputFolder.at(output)
        if output_state(folder) == "finished":
            made_from = own_attributes(output)["job"].get("image", {}).get("location")
            receipt = Receipt.newest_in([folder]) or Receipt(str(made_from))
            return None if last_change(receipt.input) else receipt
    return None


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
    if channels := BRACES.search(pattern):  # one image, wherever its first channel is
        first = re.escape(channels[1].split(",")[0].strip())
        after = re.escape(WILDCARD.split(pattern[channels.end() :])[0])
        word = re.compile(f"(.*){first}(?={after})")
        matches = _expand(prefix, expand_braces(pattern)[0])
        return [word.sub(lambda found: found[1] + channels[0], each, count=1) for each in matches]
    if suffix := READING_SUFFIX.search(pattern):  # it says how to read each match
        stem = pattern[: suffix.start()]
        return list(_glob(prefix, pattern)) or [each + suffix[0] for each in _glob(prefix, stem)]
    return _glob(prefix, pattern)


def _glob(prefix: str, pattern: str) -> Iterable[str]:
    if is_url(pattern):
        return glob_urls(pattern)
    root = Path(pattern).anchor  # "/" or a drive, if there is no prefix
    return glob_paths(Path(prefix or root), Path(pattern).relative_to(root).parts)


def _used_by_steps(job: JobFile, matches: list[str]) -> set[str]:
    """The ``matches`` that are outputs or companions, or else each run would feed the next."""
    places = [place for step in job.steps for place in step.places.values()]
    used = {
        _identity_and_name(filled)
        for match in matches
        for place in places
        if (filled := place.fill(Input(match))) != match
    }
    outs = [step.places["out"] for step in job.steps if step.writes]

    def is_orphan(match: str) -> bool:
        """An output whose input has gone."""
        with suppress(InputError):
            fits = any(out.fits(match) and out.fill(Input(match)) != match for out in outs)
            return fits and holds_output(OutputFolder.at(match))
        return False

    if job.summary:
        used |= {_identity_and_name(f"{job.summary[:-4]}{end}") for end in (".csv", ".html")}
    return {match for match in matches if _identity_and_name(match) in used or is_orphan(match)}


def _clashes(job: JobFile, inputs: list[Input]) -> dict[Input, str]:
    """Inputs that would share an output, or whose output would be inside another."""
    writers = defaultdict(list)
    for item in inputs:
        for step in job.steps:
            for key in step.output_keys:
                writers[identity(step.places[key].fill(item))].append(item)
    taken = {identity(item.path) for item in inputs} | writers.keys()
    problems = {}
    for out, items in writers.items():
        around = (out[: slash.start()] for slash in re.finditer("/", out))
        outer = next((place for place in around if place in taken), None)
        for item in items:
            if outer is not None:
                problems[item] = f"Its output {out} would be inside {outer}. Change out."
            elif len(items) > 1:
                others = (each.location for each in items if each != item)
                other = next(others, "another of its steps")
                problems[item] = (
                    f"Its output {out} is also that of {other}. Rename one, or make out tell "
                    "them apart with {name}, {parent} or {position}."
                )
    return problems
