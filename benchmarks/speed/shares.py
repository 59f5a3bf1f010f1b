"""Where a `segment` job's time goes. It must run on threads of this process."""

import time
from contextlib import ExitStack
from unittest.mock import patch

from sepdask.engine.pyramid import _Downsampler
from sepdask.io.image.image import Image
from sepdask.io.output.arrays import OutputArray
from sepdask.io.output.record import Record
from sepdask.jobs.segment.task import SegmentTask

_PARTS = {
    "read": [(Image, "read")],
    "compute": [(SegmentTask, "compute")],
    "write": [(OutputArray, "encode"), (Record, "commit")],
    "pyramids": [(_Downsampler, "_downsampled")],
}


def seconds_by_part(job):
    """CPU seconds. "other" is the engine, and what the parts leave to threads of their own."""
    spent = {part: [] for part in _PARTS}

    def clocked(function, times):
        def run(*arguments, **options):
            start = time.thread_time()
            try:
                return function(*arguments, **options)
            finally:
                times.append(time.thread_time() - start)

        return run

    with ExitStack() as stack:
        for part, methods in _PARTS.items():
            for owner, name in methods:
                method = clocked(getattr(owner, name), spent[part])
                stack.enter_context(patch.object(owner, name, method))
        start = time.process_time()
        job()
        total = time.process_time() - start
    if idle := [part for part, times in spent.items() if not times]:
        raise SystemExit(f"No time was seen in: {', '.join(idle)}.")
    seconds = {part: sum(times) for part, times in spent.items()}
    return seconds | {"other": total - sum(seconds.values())}
