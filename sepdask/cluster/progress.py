"""Progress on stderr: a bar on a terminal or in a notebook, and plain lines in a log."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

# Seconds between lines: a tenth of the elapsed time, within these limits, to keep logs short.
_MIN_GAP, _MAX_GAP = 5.0, 60.0

logger = logging.getLogger(__name__)

Observer = Callable[[str, int, int], None]
_observer: ContextVar[Observer] = ContextVar("observer", default=lambda *_: None)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Call ``observer(label, done, total)`` as this thread's jobs advance. It may raise to stop."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


@contextmanager
def progress(
    label: str, total: int, *, show: bool, unit: str = ""
) -> Iterator[Callable[[int], None]]:
    """Yield ``advance(n)``, which counts ``n`` of ``total`` as done. ``unit`` is a plural.

    The start and the end are logged, whether or not the progress is shown.
    """
    logger.info("%s: started, with %d %s to do", label, total, unit or "steps")
    started, ending, done, observe = monotonic(), "stopped", 0, _observer.get()

    def advance(count: int) -> None:
        nonlocal done
        done += count
        display(count)
        observe(label, done, total)

    try:
        observe(label, 0, total)
        with _display(label, total, show, unit) as display:
            yield advance
        ending = "finished"
    finally:
        logger.info("%s: %s after %.1f s", label, ending, monotonic() - started)


@contextmanager
def _display(label: str, total: int, show: bool, unit: str) -> Iterator[Callable[[int], None]]:
    if not show:
        yield lambda _: None
        return
    console = Console(stderr=True)
    if not (console.is_interactive or console.is_jupyter):
        lines = _Lines(label, total, unit)
        try:
            yield lines.advance
        finally:
            lines.write(last=True)
        return
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    with bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)


class _Lines:
    """Progress as plain lines, for a stderr that is a file."""

    def __init__(self, label: str, total: int, unit: str) -> None:
        self._label, self._total, self._unit = label, total, f" {unit}" if unit else ""
        self._done = 0
        self._started = self._written = monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        gap = min(max((self._written - self._started) / 10, _MIN_GAP), _MAX_GAP)
        if 0 < self._done < self._total and monotonic() - self._written >= gap:
            self.write(last=False)

    def write(self, *, last: bool) -> None:
        self._written = monotonic()
        done, total, seconds = self._done, self._total, self._written - self._started
        rate = done / seconds if seconds else 0.0
        time = f"took {_clock(seconds)}" if last else f"{_clock((total - done) / rate)} left"
        percent = 100 * done // total if total else 100
        speed = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
        line = f"{percent}% ({done:,} of {total:,}{self._unit}), {speed}{self._unit}/s, {time}"
        with suppress(OSError):  # a full disk or a closed pipe under the log must not end a job
            print(f"{self._label}: {line}", file=sys.stderr, flush=True)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
