"""Showing and saving the ``sepdask`` logger's records: stages, retries, lost workers, slow tasks.

This module imports nothing heavy, so that the command line starts quickly.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sepdask.errors import InputError, without_credentials
from sepdask.storage.local import expand_path

logger = logging.getLogger("sepdask")
logger.addHandler(logging.NullHandler())

_LINE = "%(asctime)s %(levelname)s %(name)s: %(message)s"
_TIME = "%Y-%m-%dT%H:%M:%S%z"


@contextmanager
def logging_to(
    file: str | os.PathLike[str] | None = None, *, verbose: bool = False
) -> Iterator[None]:
    """Meanwhile, append the log to ``file``, and with ``verbose`` show it on stderr too.

    An error that ends the block is the file's last record.
    """
    with ExitStack() as undo:
        saved = None if file is None else _open_log(file)
        for handler in filter(None, [saved, _StderrHandler() if verbose else None]):
            handler.setFormatter(_Formatter(_LINE, _TIME))
            undo.callback(_close, handler)
            logger.addHandler(handler)
            if not logger.isEnabledFor(logging.INFO):
                undo.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.INFO)
        try:
            yield
        except Exception as error:
            if saved is not None and str(error):  # stderr gets the error from whoever handles it
                text = f"{type(error).__name__}: {error}"
                saved.handle(logger.makeRecord(logger.name, logging.ERROR, "", 0, text, (), None))
            raise


def _open_log(file: str | os.PathLike[str]) -> logging.Handler:
    if "://" in os.fspath(file):
        raise InputError(f"The log {file} is a URL, but must be a file on this machine.")
    try:
        path = expand_path(file)
        if path.is_file() and not _is_log(path):
            raise InputError(f"The log {file} exists, and is not a log. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        return _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"The log {file} cannot be written ({cause}). Choose another.") from None


def _is_log(path: Path) -> bool:
    """Tell a log from an image, a table or a job file that was named by mistake."""
    with path.open("rb") as file:
        start = file.read(1024)
    is_text = path.suffix in ("", ".log", ".txt", ".out", ".err") and b"\0" not in start
    return is_text or not start or b" sepdask" in start[:40]


def _close(handler: logging.Handler) -> None:
    logger.removeHandler(handler)
    with suppress(OSError):
        handler.close()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Indented, so that text from a file's name cannot pass for a record of its own.
        return without_credentials(super().format(record)).replace("\n", "\n    ")


class _FileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):  # a full disk would fill stderr with these
            super().handleError(record)


class _StderrHandler(logging.Handler):
    """Looks stderr up for each record, as a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            print(self.format(record), file=sys.stderr, flush=True)
