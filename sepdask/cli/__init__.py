"""The command line. Commands import their jobs when they run, so that help is quick."""

import atexit
import gc
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import NoReturn

from sepdask.cli.commands import app
from sepdask.display import printable
from sepdask.errors import InputError, SepdaskError, StoppedError

_FAILED, _REFUSED, _RESUMABLE = 1, 2, 75
_START_SECONDS = 3


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command, and exit with its status."""
    if arguments is None:  # the process is ours
        _pause_garbage_collection()
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(args=arguments, prog_name="sepdask")
        except StoppedError as error:
            print(error, file=sys.stderr)
            sys.exit(_RESUMABLE)
        except (SepdaskError, OSError) as error:
            print(*map(printable, f"Error: {error}".split("\n")), sep="\n", file=sys.stderr)
            sys.exit(_REFUSED if isinstance(error, InputError) else _FAILED)
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
            print(
                f"Error: Out of memory. {str(error).rstrip('.') or 'An allocation failed'}. What "
                "was finished is kept. Give the job more memory or fewer --workers, or store the "
                "input in smaller chunks.",
                file=sys.stderr,
            )
            sys.exit(_FAILED)
    sys.exit(0)


def _is_out_of_memory(error: Exception) -> bool:
    """Whether memory ran out, which can also stop a thread from starting or a library loading."""
    signs = ("can't start new thread", "failed to map segment")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def _pause_garbage_collection() -> None:
    """Pause garbage collection while libraries load, and at exit. That saves a second."""
    gc.disable()
    resume = threading.Timer(_START_SECONDS, gc.enable)
    resume.daemon = True
    resume.start()
    atexit.register(gc.freeze)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"Warning: {message}", file=sys.stderr)
