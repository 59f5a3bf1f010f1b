"""The flags --verbose and --log, which every command takes."""

import functools
import inspect
import logging
import time
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from sepdask._version import __version__
from sepdask.logs import logging_to

logger = logging.getLogger(__name__)

_Verbose = Annotated[
    bool, Option("--verbose", help="Show stages, retries, lost workers and slow tasks on stderr.")
]
_Log = Annotated[
    str | None, Option("--log", metavar="FILE", help="Append what --verbose shows to this file.")
]


def with_log_flags(name: str, command: Callable[..., None]) -> Callable[..., None]:
    """Return ``command`` with the two flags added."""

    @functools.wraps(command)
    def logged(*, verbose: bool, log: str | None, **given: Any) -> None:
        with logging_to(log, verbose=verbose):
            started = time.monotonic()
            logger.info("sepdask %s: %s", __version__, name)
            command(**given)
            logger.info("%s: done in %.1f s", name, time.monotonic() - started)

    keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    flags = [
        *inspect.signature(command, eval_str=True).parameters.values(),
        keyword("verbose", default=False, annotation=_Verbose),
        keyword("log", default=None, annotation=_Log),
    ]
    logged.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    logged.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return logged
