"""Identify this sepdask by a hash of its source, as two checkouts can share a version."""

import hashlib
from pathlib import Path

from sepdask._version import __version__

FOLDER = Path(__file__).parents[1]


def _digest() -> str:
    digest = hashlib.sha256()
    names = (path.relative_to(FOLDER).as_posix() for path in FOLDER.rglob("[!.]*.py"))
    # Copies that editors and notebooks leave in hidden folders are not code.
    for name in sorted(name for name in names if "/." not in f"/{name}"):
        source = (FOLDER / name).read_bytes().replace(b"\r\n", b"\n")
        digest.update(f"{name} {len(source)} ".encode() + source)
    return digest.hexdigest()[:12]


# Taken on import, as a process goes on running the old code after an upgrade.
IDENTITY = f"{__version__} (code {_digest()})"
