"""Stopping a job on Ctrl-C or SIGTERM."""

import _thread
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sepdask.errors import StoppedError

_DEFAULTS: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


@contextmanager
def stoppable(output: object, is_replacing: Callable[[], bool]) -> Iterator[None]:
    """Turn Ctrl-C, and a SIGTERM that the program does not handle itself, into StoppedError.

    ``is_replacing`` says whether an old output is still to be overwritten.
    """
    received: list[signal.Signals] = []
    try:
        with interrupting(received):
            yield
    except BaseException as error:
        # Compiled code that is interrupted may raise something else.
        if isinstance(error, StoppedError) or not (
            received or isinstance(error, KeyboardInterrupt)
        ):
            raise
        if is_replacing():
            raise StoppedError(
                f"Stopped before {output} was replaced, so any old result is still there. "
                "Run the same job again, with --overwrite."
            ) from None
        raise StoppedError(
            f"Stopped before {output} was finished. Run the same job again, "
            "without --overwrite, to resume it."
        ) from None


@contextmanager
def interrupting(received: list[signal.Signals]) -> Iterator[None]:
    """Make both signals raise KeyboardInterrupt, and note them in ``received``."""
    taken = [number for number in _DEFAULTS if signal.getsignal(number) == _DEFAULTS[number]]
    if not taken or threading.current_thread() is not threading.main_thread():
        yield
        return
    report = sys.unraisablehook

    def interrupt(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        raise KeyboardInterrupt

    def repeat_if_lost(lost: Any) -> None:
        # Python drops what is raised in a finaliser, or in one of the compiler's callbacks.
        if received and lost.exc_type is KeyboardInterrupt:
            threading.Timer(0.02, _thread.interrupt_main, received[-1:]).start()
        else:
            report(lost)

    try:
        sys.unraisablehook = repeat_if_lost
        for number in taken:
            signal.signal(number, interrupt)
        yield
    finally:
        for number in taken:
            signal.signal(number, _DEFAULTS[number])
        sys.unraisablehook = report
