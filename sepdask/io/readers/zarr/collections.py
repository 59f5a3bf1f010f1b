"""The images that a plate, a well or a bioformats2raw store lists, and xarray's coordinates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np
import zarr

from sepdask.geometry import axis_letter
from sepdask.io.image.image import RawImage
from sepdask.io.output.formats import ome_attributes
from sepdask.io.readers.arrays import with_coordinates
from sepdask.io.readers.files import check_metadata_size


@dataclass(frozen=True)
class ListedImages:
    """The paths of the images in a plate, a well or a bioformats2raw store.

    They are found one at a time, as each well costs a request and a plate may have 1,536.
    """

    group: zarr.Group

    def __iter__(self) -> Iterator[str]:
        return _listed_images(self.group)


def _listed_images(group: zarr.Group) -> Iterator[str]:
    """Take the paths from the metadata, as a web server cannot list folders."""
    attributes = ome_attributes(group.attrs)
    if "plate" in attributes:
        for path in (well["path"] for well in attributes["plate"]["wells"]):
            if isinstance(well := group.get(path), zarr.Group):
                fields = list(_listed_images(well)) or sorted(well.group_keys())
                yield from (f"{path}/{field}" for field in fields)
    elif "well" in attributes:
        paths = (str(image["path"]) for image in attributes["well"]["images"])
        yield from filter(group.__contains__, paths)
    elif "bioformats2raw.layout" in attributes:
        yield from takewhile(group.__contains__, map(str, count()))


def with_sibling_coordinates(
    stored: RawImage, dims: Sequence[object], parent: zarr.Group
) -> RawImage:
    """Add the coordinates that xarray keeps beside an array, under the names of its ``dims``."""
    coordinates = {}
    for position, (name, letter) in enumerate(zip(dims, stored.axis_names or (), strict=True)):
        array = parent.get(str(name)) if name and axis_letter(letter) else None
        if isinstance(array, zarr.Array) and array.shape == (stored.pixels.shape[position],):
            check_metadata_size(f"The coordinate {name} of {stored.name}", 8 * array.size)
            unit = str(array.attrs.get("units")).partition(" since ")[0]
            coordinates[position] = np.asarray(array[...]), unit
    if not coordinates:
        return stored
    return with_coordinates(stored, coordinates)
