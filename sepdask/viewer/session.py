"""What the widget does, without a window: one thread trains and runs jobs, and one predicts."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from sepdask.cluster.progress import observing
from sepdask.errors import InputError, OtherJobError, SepdaskError, without_credentials
from sepdask.geometry import Region, Shape
from sepdask.jobs.segment.spec import segment
from sepdask.kernels.network.inference import even_cells
from sepdask.models.classifiers.network import NetworkClassifier
from sepdask.models.model import Model
from sepdask.viewer.arrays import contains
from sepdask.viewer.learning import Learner, Predictor
from sepdask.viewer.project import Project, absolute
from sepdask.viewer.strokes import digest_of

logger = logging.getLogger(__name__)

MAX_PREVIEW = 2048
"""Voxels along an axis. A wider view is predicted only in part, always at the finest level."""
_PIECE = 768
TRAINING, SEGMENTING = "Training the network", "Segmenting"


@dataclass(frozen=True, eq=False)
class Preview:
    """What ``model`` gives in ``box``, which has the strokes' axes. It fills until complete."""

    model: Model
    box: Region
    labels: np.ndarray
    uncertainty: np.ndarray
    is_complete: bool = False

    def draw(self, name: str, steps: np.ndarray, box: Region) -> np.ndarray:
        """A box of a level with these ``steps``, of the array called ``name``."""
        first = np.maximum(-(np.negative(self.box.start) // steps), box.start)
        stop = np.minimum(-(np.negative(self.box.stop) // steps), box.stop)
        result = np.zeros(box.shape, np.uint8)
        if (first < stop).all():
            picks = map(slice, first * steps - self.box.start, stop * steps - self.box.start, steps)
            result[*map(slice, first - box.start, stop - box.start)] = getattr(self, name)[*picks]
        return result


class _StopError(Exception):
    """Raised in a thread whose work is no longer wanted."""


class Session:
    """Keeps the model up with the strokes, and the preview with the model and the view.

    No method waits for either. ``notify`` is called, from any thread, when an attribute changes.
    """

    def __init__(self, project: Project, notify: Callable[[], None] = lambda: None) -> None:
        self.project, self.strokes, self.notify = project, project.strokes, notify
        self.model, self._learned = project.learned()
        self.preview: Preview | None = None
        self.job: str | None = None
        self.progress: tuple[str, int, int] | None = None  # a stage, its work done, and in all
        self.error: str | None = None
        self.note: str | None = None  # how the last job ended
        self.result: str | None = None  # the last finished output
        self.conflict: str | None = None  # an output that holds another job's result
        self._learner = Learner(project.image)
        self._predictor: Predictor | None = None
        self._view: Region | None = None
        self._is_cut = self._is_training = self._is_view_at_fault = False
        self._stop, self._closed = threading.Event(), threading.Event()
        self._trainer, self._previewer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.learn()
        self._submit(self._trainer, self._learner.warm_up)

    @property
    def uses_network(self) -> bool:
        return self.model is not None and isinstance(self.model.classifier, NetworkClassifier)

    @property
    def painted(self) -> list[int]:
        """The classes that have strokes."""
        return sorted(set().union(*(marks.classes for marks in self.strokes.saved.values())))

    @property
    def status(self) -> str:
        """What is going on, or what to do next."""
        names, painted = self.strokes.names, self.painted
        if self.error:
            return self.error
        if self.job:
            return "Stopping…" if self._stop.is_set() else f"{self.job}…"
        if len(painted) < 2:
            if not painted:
                return "Choose a class, and paint a few examples of it on the image."
            other = next(name for value, name in names.items() if value not in painted)
            return f"Only “{names[painted[0]]}” is painted. Now paint some “{other}”."
        if self._is_training:
            return "Learning from your strokes…"
        if self.note:
            return self.note
        if self._view is None:
            return "To see the prediction, show a slice of the image in 2D."
        if not self._is_shown(self._view):
            return "Predicting…"
        part = " Only a part of so wide a view is predicted: zoom in." * self._is_cut
        return f"Up to date. Paint where it is wrong or uncertain.{part}"

    def learn(self) -> None:
        """Call this when the strokes or the names have changed."""
        self.error = self.note = None
        self._is_training = True
        self._submit(self._trainer, self._catch_up)

    def look_at(self, view: Region | None, focus: Shape | None = None) -> None:
        """Predict a plane's box from now on. If it is too wide, the part around ``focus``."""
        self._is_cut = view is not None and max(view.shape) > MAX_PREVIEW
        if view is not None:
            is_seen = focus and contains(view, Region(focus, tuple(i + 1 for i in focus)))
            middle = np.array(focus) if is_seen else np.add(view.start, view.stop) // 2
            shape = np.minimum(view.shape, MAX_PREVIEW)
            start = np.clip(middle - shape // 2, view.start, view.stop - shape)
            view = Region(tuple(start.tolist()), tuple((start + shape).tolist()))
        self._view = view
        if self._is_view_at_fault:
            self.error, self._is_view_at_fault = None, False
        self._submit(self._previewer, self._predict)

    def train_network(self) -> None:
        """Train the network afresh. Later strokes train it further, until `use_quick_model`."""
        self._start(TRAINING, partial(self._train, network=True))

    def use_quick_model(self) -> None:
        self._start("Going back to the quick model", partial(self._train, network=False))

    def run(self, out: str, *, overwrite: bool = False) -> None:
        """Segment the whole image with the model of the strokes so far."""
        out = out if "://" in out else str(absolute(out))
        self._start(SEGMENTING, lambda: self._segment(self._latest(), out, overwrite))

    def resume(self) -> None:
        """Go on with the unfinished run, and with the model that it began with."""
        if run := self.project.unfinished:
            self._start(SEGMENTING, lambda: self._segment(self.project.model_of_run(), **run))

    def stop(self) -> None:
        self._stop.set()
        self.notify()

    def wait(self) -> None:
        """Wait until all that was asked for so far is done."""
        self._trainer.submit(int).result()
        self._previewer.submit(int).result()

    def close(self) -> None:
        """Stop, wait for the threads, and let go of the project."""
        if not self._closed.is_set():
            self._closed.set()
            self.notify = lambda: None
            for threads in (self._trainer, self._previewer):
                threads.shutdown(cancel_futures=True)
            self.project.close()

    def _submit(self, threads: ThreadPoolExecutor, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except _StopError:
                pass
            except Exception as error:
                self.error, self._is_view_at_fault = describe(error), threads is self._previewer
            self.notify()

        with suppress(RuntimeError):  # it has been closed
            threads.submit(guarded)
        self.notify()

    def _start(self, job: str, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                with observing(self._observe):
                    work()
            except _StopError:
                self.note = "Stopped." + " Resume goes on from there." * (job == SEGMENTING)
            finally:
                self.job = self.progress = None
                self._stop.clear()

        if self.job is None:
            self._stop.clear()
            self.job, self.error, self.note, self.conflict = job, None, None, None
            self._submit(self._trainer, run)

    def _observe(self, stage: str, done: int, total: int) -> None:
        if self._stop.is_set() or self._closed.is_set():
            raise _StopError
        self.progress = stage, done, total
        self.notify()

    def _catch_up(self) -> None:
        strokes, names = self.strokes.saved, self.strokes.names

        def is_stale() -> bool:
            return strokes is not self.strokes.saved or names is not self.strokes.names

        def give_way(*_: object) -> None:
            if is_stale() or self._closed.is_set():
                raise _StopError

        try:
            if len(self.painted) < 2:
                self.model = self.preview = self._learned = None
            elif digest_of(strokes, names) != self._learned:
                self._is_training = True
                with observing(give_way):
                    self._train(self.uses_network, self.model)
        except SepdaskError:
            if not is_stale():  # or else the strokes changed under it, and another try is queued
                raise
        finally:
            self._is_training = is_stale()

    def _train(self, network: bool, start: Model | None = None) -> None:
        strokes, names = self.strokes.saved, self.strokes.names
        if network:
            model = self._learner.network(self.strokes.path, start)
        else:
            model = self._learner.quick_model(strokes, names)
        self.model, self._learned = model, digest_of(strokes, names)
        self._submit(self._previewer, self._predict)
        self.project.keep_model(model, self._learned)

    def _latest(self) -> Model:
        self._catch_up()
        if self.model is None:
            raise InputError("There is no model yet. Paint at least two classes.")
        return self.model

    def _segment(self, model: Model, out: str, overwrite: bool) -> None:
        project, has_begun = self.project, False

        def observe(stage: str, done: int, total: int) -> None:
            nonlocal has_begun
            if not has_begun:  # only now, as a run that is refused must not displace another
                project.begin_run(model, out, overwrite)
                has_begun = True
            self._observe(stage, done, total)

        try:
            with observing(observe):
                segment(project.source, model, out, overwrite=overwrite, **project.reading)
        except OtherJobError:
            self.conflict = out
            return
        if project.unfinished and project.unfinished["out"] == out:
            project.end_run()
        self.result, self.note = out, f"Wrote {without_credentials(Path(out).name)}."

    def _is_shown(self, view: Region) -> bool:
        shown = self.preview
        is_current = shown is not None and shown.is_complete and shown.model is self.model
        return is_current and shown is not None and contains(shown.box, view)

    def _predict(self) -> None:
        model, view, before = self.model, self._view, self.preview
        if model is None or view is None or self._is_shown(view):
            return
        if self._predictor is None or self._predictor.model is not model:
            self._predictor = self._learner.predictor(model)
        # The old prediction stays in sight until the new one covers it.
        labels, uncertainty = (
            before.draw(name, np.ones(len(view.shape), int), view)
            if before
            else np.zeros(view.shape, np.uint8)
            for name in ("labels", "uncertainty")
        )
        preview = Preview(model, view, labels, uncertainty)
        middle, ndim = np.add(view.start, view.stop), len(self.project.image.spatial_shape)
        pieces = even_cells(view, (_PIECE,) * len(view.shape))
        for piece in sorted(pieces, key=lambda p: np.abs(np.add(p.start, p.stop) - middle).sum()):
            if self.model is not model or self._view != view or self._closed.is_set():
                return
            frame = piece.start[0] if len(piece.start) > ndim else 0
            here = piece.relative_to(view).slices
            box = Region(piece.start[-ndim:], piece.stop[-ndim:])
            labels[here], uncertainty[here] = self._predictor.predict(frame, box)
            self.preview = replace(preview) if self.model else None
            self.notify()
        self.preview = replace(preview, is_complete=True) if self.model else None


def describe(error: Exception) -> str:
    """An error's text for the window. The traceback of an unexpected one goes to the log."""
    if isinstance(error, SepdaskError | OSError):
        return without_credentials(str(error))
    logger.error("Unexpected error", exc_info=error)
    return without_credentials(f"Unexpected {type(error).__name__}: {error}")
