"""Recognise a file's format by its first bytes, and choose its reader."""

import re
from collections.abc import Callable
from pathlib import Path
from xml.etree.ElementTree import Element

from sepdask.errors import InputError, MissingInputError
from sepdask.io.image.image import RawImage
from sepdask.io.readers.files import read_xml
from sepdask.io.readers.formats.czi import read_czi
from sepdask.io.readers.formats.lif import read_lif
from sepdask.io.readers.formats.mrc import read_mrc
from sepdask.io.readers.formats.n5 import read_n5_views
from sepdask.io.readers.formats.nd2 import read_nd2
from sepdask.io.readers.formats.nifti import read_nifti
from sepdask.io.readers.formats.nrrd import read_nrrd
from sepdask.io.readers.pictures import read_picture
from sepdask.io.readers.raw import read_npy
from sepdask.io.readers.tiff.reader import read_tiff
from sepdask.io.readers.zarr.images import read_zipped_zarr
from sepdask.storage.locations import Location

SIGNATURE_LENGTH = 352

Reader = Callable[[Location, str, int | None], RawImage]  # the file, a path inside it, and a level

_FORMATS = (
    "zarr and OME-Zarr (zipped too), TIFF, HDF5, Imaris, BigDataViewer, ND2, CZI, LIF, MRC, NIfTI, "
    "NRRD, N5, Neuroglancer precomputed, .npy, PNG, GIF, JPEG, and folders of slices"
)


def reader_for(name: str, beginning: bytes) -> Reader | None:
    """Return the reader for a file of this name that begins so, if there is one."""
    for pattern, reader in _BY_CONTENT.items():
        if re.match(pattern, beginning, re.DOTALL):
            return reader
    named = (reader for suffix, reader in _BY_NAME.items() if re.search(suffix, name.lower()))
    return next(named, None) if beginning else None


def unknown_format(place: Location) -> InputError:
    return InputError(f"{place} is not an image that sepdask reads. It reads {_FORMATS}.")


def _read_hdf5(place: Location, inner: str, level: int | None) -> RawImage:
    # Imported here, as h5py would cost every worker time and memory.
    from sepdask.io.readers.hdf5.layouts import read_hdf5

    return read_hdf5(place, inner, level)


def _read_xml(place: Location, inner: str, level: int | None) -> RawImage:
    if place.name.lower().endswith(".companion.ome") and isinstance(place, Path):
        return read_tiff(place, inner)
    if place.name.lower().endswith(".xml") and (root := read_xml(place)).tag == "SpimData":
        return _read_spim_data(place, root, inner, level or 0)
    raise unknown_format(place)


def _read_spim_data(place: Location, root: Element, inner: str, level: int) -> RawImage:
    """Read the HDF5 file or N5 folder that BigDataViewer's XML names."""
    from sepdask.io.readers.hdf5.layouts import read_hdf5_views

    for tag, read in {"hdf5": read_hdf5_views, "n5": read_n5_views}.items():
        if name := root.findtext(f".//ImageLoader/{tag}"):
            data = place.parents[0] / name.strip().removeprefix("file:").removeprefix("./")
            if not (data / "attributes.json" if tag == "n5" else data).exists():
                raise MissingInputError(
                    f"{data} does not exist, but {place} keeps its pixels there."
                )
            return read(data, root, place, inner, level)
    loader = next(root.iter("ImageLoader"), root)
    where = " ".join(" ".join(loader.itertext()).split())[:200]
    raise InputError(
        f"The images of {place} are not in an HDF5 file or N5 folder beside it: its loader is "
        f"{loader.get('format')} ({where}). Give the images' own path or URL instead."
    )


def _one_image(read: Callable[[Location], RawImage]) -> Reader:
    def reader(place: Location, inner: str, level: int | None) -> RawImage:
        if inner:
            raise MissingInputError(f"{place / inner} does not exist.")
        return read(place)

    return reader


def _without_levels(read: Callable[[Location, str], RawImage]) -> Reader:
    return lambda place, inner, _: read(place, inner)


_BY_CONTENT: dict[bytes, Reader] = {
    rb"II[*+]\0|MM\0[*+]": _without_levels(read_tiff),
    rb"\x89PNG|GIF8|\xff\xd8\xff": _one_image(read_picture),
    rb"\x93NUMPY": _one_image(read_npy),
    rb"\x89HDF": _read_hdf5,
    rb"PK\x03\x04": read_zipped_zarr,
    rb"(\xef\xbb\xbf)?\s*<(\?xml|!--|Spim|OME)": _read_xml,
    rb"\xda\xce\xbe\x0a": _without_levels(read_nd2),
    rb"ZISRAWFILE": _without_levels(read_czi),
    rb"p\0\0\0.{4}\*.{4}<\0": _without_levels(read_lif),
    rb"NRRD000": _one_image(read_nrrd),
    rb".{344}n[+i]1\0|.{4}n[+i]2\0": _one_image(read_nifti),
    rb".{208}MAP[ \0]": _one_image(read_mrc),
}
# Gzipped files, and those from before their format had a signature.
_BY_NAME: dict[str, Reader] = {
    r"\.(nii|hdr\.gz|img)(\.gz)?$": _one_image(read_nifti),
    r"\.(mrcs?|map|rec|st|ali)(\.gz)?$": _one_image(read_mrc),
    r"\.nd2$": _without_levels(read_nd2),
}
