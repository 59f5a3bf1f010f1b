"""How to run a job, none of which changes its result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from distributed import Client

from sepdask.cluster.connect import check_cluster, connect
from sepdask.engine.parts import Part
from sepdask.errors import InputError, check_bool
from sepdask.io.image.image import Image


@dataclass(frozen=True)
class RunOptions:
    """``cluster`` holds the keywords of `connect`."""

    overwrite: bool
    dry_run: bool
    part: Part | None
    progress: bool
    cluster: dict[str, Any]

    @classmethod
    def parse(
        cls, *, overwrite: bool, dry_run: bool, part: str | None, progress: bool, **cluster: Any
    ) -> "RunOptions":
        check_cluster(**cluster)
        if check_bool("overwrite", overwrite) and part is not None:
            raise InputError(
                "part and overwrite were given together, so each part would erase the others' "
                "work. Remove the old output first, or choose another."
            )
        share = None if part is None else Part.parse(part)
        return cls(overwrite, check_bool("dry_run", dry_run), share, progress, cluster)


@contextmanager
def on_demand(
    options: RunOptions, inputs: Sequence[Image | None]
) -> Iterator[Callable[[], Client]]:
    """Yield a function that gives the client, and starts the cluster if this is its first call."""
    with ExitStack() as opened:
        yield cache(lambda: opened.enter_context(connect(**options.cluster, inputs=inputs)))
