"""Where a `segment` job's time goes. It must run on threads of this process."""

import time
from contextlib import ExitStack
from unittest.mock import patch

from sepdask.engine.pyramid import _Halving
from sepdask.io.image.image import Image
from sepdask.io.output.arrays import OutputArray
from sepdask.io.output.record import Record
from sepdask.jobs.segment.task import SegmentTask
from sepdask.kernels.separable.workspace import Workspace

_PARTS = {
    "read": [(Image, "read")],
    "filter": [(Workspace, "run")],
    "classify": [(SegmentTask, "compute")],
    "write": [(OutputArray, "encode"), (Record, "commit")],
    "pyramids": [(_Halving, "_halved")],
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
    seconds["classify"] -= seconds["filter"]  # which it calls
    return seconds | {"other": total - sum(seconds.values())}


def without_computing(job):
    """Reads every block, and writes the first shard's results for each one of that shape."""
    known, results = {}, SegmentTask.compute

    def repeated(self, piece):
        if piece.region.shape not in known:
            known[piece.region.shape] = results(self, piece)
        return known[piece.region.shape]

    with patch.object(SegmentTask, "compute", repeated):
        job()
