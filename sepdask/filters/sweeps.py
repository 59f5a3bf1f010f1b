"""Runs the compiled kernel over a region, tile by tile."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from sepdask.geometry import Grid, Region
from sepdask.kernels.codegen.copies import STREAMS_WELL
from sepdask.kernels.separable.program import Program, tiles_of
from sepdask.kernels.separable.workspace import Workspace

_CACHE_BYTES = 2**23  # a larger result would not stay in the caches anyway


@dataclass(frozen=True)
class DirectConvolution:
    """Writes a bank's responses in a region of the data to ``out``."""

    program: Program
    mode: str
    constant: float
    threads: int

    def __call__(self, data: np.ndarray, region: Region, out: np.ndarray) -> None:
        tiles = tiles_of(region.shape)

        def sweep(waiting: Iterable[Region]) -> None:
            workspace = Workspace(self.program, tiles.cell)
            for tile in waiting:
                context = self.program.context(tile.shifted(region.start))
                workspace.run(
                    data,
                    context,
                    out[:, *tile.slices],
                    mode=self.mode,
                    constant=self.constant,
                    streamed=STREAMS_WELL and out.nbytes > _CACHE_BYTES,
                )

        sweep_on_threads(sweep, tiles, self.threads)


def sweep_on_threads(sweep: Callable[[Iterable[Region]], None], tiles: Grid, threads: int) -> None:
    """Process ``tiles`` on threads. Each thread calls ``sweep`` with one shared iterator."""
    waiting = iter(list(tiles))  # a list's iterator can be shared between threads
    if threads == 1:
        sweep(waiting)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(sweep, [waiting] * min(threads, len(tiles))))
