"""One step of a job file, for one input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from sepdask.batch.steps import IMAGE, Step, main_input
from sepdask.engine.planning.plan import Plan
from sepdask.engine.prepared import PreparedJob, State, output_state
from sepdask.engine.run import JobReport
from sepdask.engine.worker import on_output
from sepdask.errors import without_credentials
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.state import read_root
from sepdask.jobs.declaration.base import JobSpec

_READING = (IMAGE, "axes", "level")


@dataclass
class Task:
    """``found`` is its state when the run reached it, and ``stale`` says why it is out of date.

    ``key`` names it in the input's receipt.
    """

    step: Step
    keywords: dict[str, Any]
    key: str
    found: Literal["new", "unfinished", "finished", "removed"] = "new"
    stale: str | None = None
    is_done: bool = False
    """Whether this run completed it."""
    plan: Plan | None = None
    report: JobReport | None = None
    prepared: PreparedJob[Any] | None = None

    @property
    def run(self) -> str:
        return str(self.step.spec.command)

    @property
    def out(self) -> str | None:
        """The output, or a report's file. None for a step that only checks or scores."""
        return self.keywords.get("out")

    @property
    def folder(self) -> OutputFolder:
        return OutputFolder.at(self.keywords["out"])

    @property
    def label(self) -> str:
        """What messages call it."""
        return without_credentials(self.out or f"{self.run} of {self.keywords[IMAGE]}")

    @property
    def is_finished(self) -> bool:
        """Whether it has been done on its present inputs, even if its output was removed since."""
        return self.is_done or (self.found in ("finished", "removed") and not self.stale)

    @property
    def is_stored(self) -> bool:
        """Whether its finished OME-Zarr is there."""
        return self.step.writes and self.is_finished and (self.is_done or self.found != "removed")

    def output_state(self) -> State:
        """How far its output is. The user's own files may be left where an intermediate was."""
        if not self.step.keep and on_output(self.folder, lambda: read_root(self.folder)) is None:
            return "new"
        return output_state(self.folder)

    def reads(self, other: Task) -> list[str]:
        """The keys by which it reads the output of ``other``."""
        return [
            key
            for key in self.step.input_keys
            if other.step.writes and f"{self.keywords[key]}/".startswith(f"{other.out}/")
        ]

    def spec(self, **changes: Any) -> JobSpec[Any]:
        """Its job, with some keywords changed."""
        keywords = self.keywords | changes
        keywords[main_input(self.step.spec)] = keywords.pop(IMAGE)
        return self.step.spec(**keywords)

    def stand_in(self, earlier: list[Task]) -> dict[str, Any] | None:
        """Keywords that replace an image not made yet by one like it, so that it can be planned.

        None if there is no such image.
        """
        awaited = [other for other in earlier if not other.is_stored and self.reads(other)]
        if not awaited:
            return {}
        maker, *others = awaited
        is_like = maker.step.keeps_shape and self.keywords[IMAGE] == maker.out
        if not is_like or others or self.found != "new" or self.reads(maker) != [IMAGE]:
            return None
        if maker.keywords.keys() & {"region", "channel"}:  # its output is only a part of its input
            return None
        if (before := maker.stand_in(earlier[: earlier.index(maker)])) is None:
            return None
        instead = {key: maker.keywords[key] for key in _READING if key in maker.keywords} | before
        # Axes and level are the step's own to choose, and would apply to its mask too.
        own = self.keywords.keys() & {"axes", "level"}
        return None if own or (len(instead) > 1 and "mask" in self.keywords) else instead
