"""Keep the computed chunks of a dask array in temporary files, so that each is computed once.

A job reads overlapping regions: blocks with their halos, and samples before those.
"""

import math
import os
import shutil
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import dask
import locket
import numpy as np

from sepdask.geometry import Shape
from sepdask.storage.local import atomic_write

_MAX_BYTES = 16 * 2**30  # that one process keeps
_BATCH_BYTES, _BATCH_CHUNKS = 2**26, 64  # computed together, which shares the steps before them


class ChunkCache:
    """A cache in Dask's ``temporary-directory``, which is removed with this object.

    Copies in other processes share its files if they can see them, and else have their own.
    """

    def __init__(self, array: Any) -> None:
        self.array = array
        self._make_folder()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_written": deque()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if not os.access(self._folder, os.W_OK):
            self._make_folder()

    def chunks(self, indices: list[Shape]) -> Iterator[tuple[Shape, np.ndarray]]:
        """Yield each of these chunks with its values, in any order."""
        chunk_bytes = math.prod(self.array.chunksize) * self.array.dtype.itemsize
        size = min(max(_BATCH_BYTES // max(chunk_bytes, 1), 1), _BATCH_CHUNKS)
        busy: list[Shape] = []
        for start in range(0, len(indices), size):
            found = self._fetch(indices[start : start + size], wait=False)
            busy += [index for index in indices[start : start + size] if index not in found]
            yield from found.items()
        for index in busy:
            yield from self._fetch([index], wait=True).items()

    def _fetch(self, indices: list[Shape], *, wait: bool) -> dict[Shape, np.ndarray]:
        """Load or compute chunks. Unless ``wait``, leave out those that another task computes."""
        found, missing, timeout = {}, [], None if wait else 0
        with ExitStack() as locks:
            for index in indices:
                if (values := self._load(index)) is None:
                    lock = locket.lock_file(f"{self._path(index)}.lock", timeout=timeout)
                    try:
                        with suppress(OSError):  # without locks, some work is merely repeated
                            locks.enter_context(lock)
                    except locket.LockError:
                        continue
                    values = self._load(index)
                if values is None:
                    missing.append(index)
                else:
                    found[index] = values
            # In this thread: a task that waited for other tasks could hold the cluster's last slot.
            computed = dask.compute(*(self.array.blocks[i] for i in missing), scheduler="sync")
            for index, values in zip(missing, computed, strict=True):
                found[index] = np.asarray(values)
                self._store(index, found[index])
        return found

    def _load(self, index: Shape) -> np.ndarray | None:
        try:
            return np.load(self._path(index), mmap_mode="r")
        except OSError:
            return None

    def _store(self, index: Shape, values: np.ndarray) -> None:
        path = self._path(index)
        with suppress(OSError, IndexError):  # a chunk that is not kept is computed again
            while self._written and self._is_full(values.nbytes):
                self._written.popleft().unlink(missing_ok=True)
            if not self._is_full(values.nbytes):
                with atomic_write(path, sync=False) as draft, draft.open("wb") as file:
                    np.save(file, values)
                self._written.append(path)
        with suppress(OSError):  # whoever waits for it finds the chunk
            Path(f"{path}.lock").unlink()

    def _is_full(self, size: int) -> bool:
        is_disk_full = shutil.disk_usage(self._folder).free - size < self._reserve
        return is_disk_full or len(self._written) * size > _MAX_BYTES

    def _path(self, index: Shape) -> Path:
        return self._folder / f"{'.'.join(map(str, index))}.npy"

    def _make_folder(self) -> None:
        parent = dask.config.get("temporary-directory", None)
        usable = parent if parent and os.access(parent, os.W_OK) else None
        self._folder = Path(tempfile.mkdtemp(prefix="sepdask-chunks-", dir=usable))
        self._reserve = shutil.disk_usage(self._folder).free * 3 // 4
        self._written: deque[Path] = deque()
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
