"""The command line. Commands import their jobs when they run, so that help is quick."""

import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from sepdask.cli.commands import app
from sepdask.cli.results import printable
from sepdask.errors import InputError, SepdaskError, StoppedError

_FAILED, _REFUSED, _RESUMABLE = 1, 2, 75


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command, and exit with its status."""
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
    sys.exit(0)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"Warning: {message}", file=sys.stderr)
