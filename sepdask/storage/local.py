"""Paths and files on a local or shared file system."""

import errno
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sepdask.errors import InputError

DRAFT_SUFFIX = re.compile(r"\.[0-9a-f]+\.partial$")
"""What `atomic_write` adds to a file's name while it writes."""

_UNUSABLE = {errno.ELOOP: "its links form a loop", errno.ENAMETOOLONG: "its name is too long"}
# Names that promise another format than OME-Zarr or a sepdask file.
_OTHER_FORMATS = re.compile(
    r"\.(tiff?|tf[28]|btf|svs|ndpi|lsm|czi|lif|nd2|oi[bfr]|vsi|ims|dv|dcm|png|jpe?g|jp2|gif|bmp"
    r"|webp|svg|pdf|mp4|avi|mov|h5|he5|hdf5?|hdf4|nc|n5|ilp|mat|np[yz]|nii|nrrd|nhdr|mh[ad]|mrc"
    r"|fits|raw|klb|vt[ikp]|swc|graphml|gml|obj|ply|stl|roi|csv|tsv|xlsx?|ods|parquet|feather|txt"
    r"|(geo)?json|xml|html?|toml|ya?ml|onnx|pth?|zip|ozx|tar|t?gz|bz2|xz|7z)$",
    re.IGNORECASE,
)


def expand_path(given: str | os.PathLike[str]) -> Path:
    """Return a user's path with ``~`` expanded, or refuse one that cannot name any file."""
    text = os.fspath(given).removeprefix("file://")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path raises for an unknown user)
    if text.startswith("~") and path.parts[1:] and not os.path.lexists(path.parts[0]):
        raise InputError(
            f"The path {text} begins with {path.parts[0]}, but no such user has a home folder "
            "here. Give the full path."
        )
    try:
        path.stat()
    except ValueError:
        raise InputError(f"The path {text!r} holds a character that no file name can.") from None
    except OSError as error:
        if error.errno in _UNUSABLE:
            raise InputError(f"The path {text} cannot be used: {_UNUSABLE[error.errno]}.") from None
    return path


def with_slashes(location: str) -> str:
    """Return a path with / between its parts, as Windows also takes it. A URL stays as it is."""
    return location if "://" in location else location.replace(os.sep, "/")


def real_path(given: str | os.PathLike[str]) -> Path:
    """Return `expand_path` of a path, made absolute and with its links followed."""
    return Path(os.path.realpath(expand_path(given)))


def format_suffix(name: str) -> str | None:
    """Return the suffix of ``name`` in lower case, if it is that of a well-known file format."""
    found = _OTHER_FORMATS.search(name.rstrip(". "))
    return found[0].lower() if found else None


def is_writable_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.W_OK | os.X_OK)


def check_creatable(path: Path, role: str) -> None:
    """Refuse a path that cannot be created, along with any missing folders above it."""
    parent = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
    if not is_writable_folder(parent):
        raise InputError(
            f"The {role} {path} cannot be created, as {parent} is not a folder that you can "
            "write to. Choose another place."
        )


def file_destination(
    given: object, role: str, suffixes: tuple[str, ...] = (), apart_from: Iterable[object] = ()
) -> Path:
    """Return the real path for a file that is to be written, or refuse it. Writes nothing.

    The name must end in one of ``suffixes``, if any are given. The file must not be, or lie
    inside, any of ``apart_from`` that is a path.
    """
    if not isinstance(given, str | os.PathLike) or "://" in str(given).removeprefix("file://"):
        raise InputError(f"The {role} is {given!r}, but must be the path of a local file.")
    path = real_path(given)
    if suffixes and not path.name.lower().endswith(suffixes):
        raise InputError(f"The {role} is {path}, but must end in {' or '.join(suffixes)}.")
    if path.is_dir():
        raise InputError(f"The {role} is {path}, which is a folder. Give a file name.")
    for other in apart_from:
        if isinstance(other, str | os.PathLike) and other and path.is_relative_to(real_path(other)):
            raise InputError(f"The {role} {path} would lie inside {other}. Put it beside that.")
    check_creatable(path, role)
    return path


@contextmanager
def atomic_write(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path, whose file then replaces ``path`` in one step.

    Missing folders are made. A failure leaves ``path`` as it was, and its error names ``path``.
    With ``sync``, the file survives a power cut once the block has ended.
    """
    draft = path.with_name(f"{path.name[:48]}.{uuid.uuid4().hex}.partial")
    try:
        make_folder(path.parent)
        yield draft
        if sync:
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException as error:
        with suppress(OSError):
            draft.unlink()
        is_about_draft = str(getattr(error, "filename", None) or draft) == str(draft)
        if isinstance(error, OSError) and error.errno and is_about_draft:
            error.filename = str(path)
        raise
    if sync:
        sync_folder(path.parent)


def make_folder(path: Path) -> None:
    """Make a folder and those above it, so that they survive a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
