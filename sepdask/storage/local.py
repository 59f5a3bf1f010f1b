"""Writing one file on a local or shared file system."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def is_writable_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.W_OK | os.X_OK)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield where to write what then replaces ``path`` in one step. A failure leaves no trace."""
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
