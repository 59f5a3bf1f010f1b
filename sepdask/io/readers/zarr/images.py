"""Reader for zarr 2 and 3: arrays, groups, and OME-Zarr up to 0.6."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import zarr
from zarr.storage import MemoryStore

from sepdask.errors import InputError, MissingInputError
from sepdask.io.image.axis_names import standard_names
from sepdask.io.image.image import RawImage
from sepdask.io.output.formats import ome_attributes
from sepdask.io.readers.arrays import read_array
from sepdask.io.readers.files import no_level, several_images, unreadable
from sepdask.io.readers.zarr.archive import ArchiveStore
from sepdask.io.readers.zarr.collections import ListedImages, with_sibling_coordinates
from sepdask.io.readers.zarr.multiscales import UnsupportedError, check_version, geometry_of
from sepdask.io.readers.zarr.nodes import ancestors_of, location_of, path_of, store_at
from sepdask.io.readers.zarr.reader import ZarrReader
from sepdask.storage.locations import Location
from sepdask.storage.retries import StoreError, with_retries


def read_zarr(location: str, level: int | None, *, unfinished: bool = False) -> RawImage:
    """Open the zarr image at an absolute path or a URL.

    An output whose job has not finished is refused, unless ``unfinished`` is set to describe it.
    """
    is_url = "://" in location
    try:
        node = with_retries(lambda: zarr.open(store_at(location), mode="r"))
    except InputError:
        raise
    except StoreError as error:
        raise unreadable(location, error) from None
    except ImportError as error:
        raise InputError(f"{location} needs a package that is not installed: {error}") from error
    except FileNotFoundError:
        raise MissingInputError(
            f"There is no zarr array or group at {location} (no zarr.json, .zarray or .zgroup)."
        ) from None
    except Exception as error:  # each store has its own type, whose message may hold a secret
        cause = None if is_url else error
        raise InputError(f"{location} cannot be opened as zarr: {error}") from cause
    return read_zarr_node(node, level, unfinished=unfinished)


def read_zipped_zarr(archive: Location, inner: str, level: int | None) -> RawImage:
    """Open the image at ``inner`` in a zip, or the only one in it."""
    store = ArchiveStore(archive)
    roots = store.roots()
    if not inner and len(roots) != 1:
        raise several_images(archive, roots)
    if len(roots) == 1 and not f"{inner}/".startswith(f"{roots[0]}/"):
        inner = f"{roots[0]}/{inner}".strip("/")
    try:
        node = zarr.open(store, path=inner, mode="r")
    except InputError:
        raise
    except FileNotFoundError:
        raise MissingInputError(f"There is no zarr array or group at {archive / inner}.") from None
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{archive / inner} cannot be opened as zarr: {error}") from error
    return read_zarr_node(node, level)


def read_zarr_node(
    node: zarr.Array | zarr.Group, level: int | None, *, unfinished: bool = False
) -> RawImage:
    """Describe an open array, or the image in an open group."""
    location = location_of(node)
    try:
        ancestors = ancestors_of(node)
        provenance = {} if unfinished else _finished_provenance([node, *ancestors])
        if isinstance(node, zarr.Group):
            stored = _read_group(node, level)
        else:
            stored = _read_level_of(ancestors[0], node) if ancestors else _read_plain(node)
    except InputError:
        raise
    except StoreError as error:
        raise unreadable(location, error) from None
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"The metadata of {location} is not valid: {error!r}.") from error
    return replace(stored, name=location, provenance=provenance)


def _read_group(group: zarr.Group, level: int | None) -> RawImage:
    if multiscale := _multiscale(group):
        try:
            return _read_level(group, multiscale, level or 0)
        except UnsupportedError as error:
            raise InputError(
                f"{location_of(group)} {error}. To read its pixels as they are stored, add an "
                "array to the path, and give the axes and the voxel size if need be: "
                f"{location_of(group)}/{multiscale.get('datasets', [{}])[0].get('path', 'ARRAY')}"
            ) from None
    names = list(islice(ListedImages(group), 2))
    if len(names) > 1:
        raise several_images(location_of(group), ListedImages(group))
    if not names:
        members = dict(sorted(group.members()))
        names = [
            name
            for name, member in members.items()
            if (member.ndim >= 2 if isinstance(member, zarr.Array) else _multiscale(member))
        ]
        if not names:
            raise several_images(location_of(group), list(members))
    if len(names) > 1:
        raise several_images(location_of(group), names)
    if isinstance(only := group[names[0]], zarr.Group):
        stored = _read_group(only, level)
    else:
        stored = with_sibling_coordinates(_read_plain(only), _dims(only), group)
    return replace(stored, location=stored.location and location_of(group))


def _dims(array: zarr.Array) -> Sequence[object]:
    """Return the names of the array's dimensions, or nothing."""
    declared: Any = getattr(array.metadata, "dimension_names", None)
    names = declared or array.attrs.get("_ARRAY_DIMENSIONS")
    return names if isinstance(names, list | tuple) and len(names) == array.ndim else ()


def _read_plain(array: zarr.Array) -> RawImage:
    names = standard_names(_dims(array), array.shape) or None
    if isinstance(array.store, MemoryStore):  # it has no place by which to know it again
        return replace(read_array(np.asarray(array[...])), axis_names=names)
    return RawImage(ZarrReader(array), location_of(array), location_of(array), names)


def _read_level_of(parent: zarr.Group, array: zarr.Array) -> RawImage:
    """Read an array that was named directly, with its image's axes and spacing if it is a level."""
    if multiscale := _multiscale(parent):
        for level, dataset in enumerate(multiscale["datasets"]):
            if f"{path_of(parent)}/{dataset['path']}" == path_of(array):
                with suppress(UnsupportedError):
                    return replace(_read_level(parent, multiscale, level), has_levels=False)
    return with_sibling_coordinates(_read_plain(array), _dims(array), parent)


def _read_level(group: zarr.Group, multiscale: Mapping[str, Any], level: int) -> RawImage:
    check_version(group.attrs, multiscale)
    paths = [str(each["path"]) for each in multiscale["datasets"]]  # some writers give numbers
    array = group.get(paths[level]) if level < len(paths) else None
    if not isinstance(array, zarr.Array):
        present = [i for i, path in enumerate(paths) if path in group]
        raise no_level(location_of(group), level, present)
    geometry, plain = geometry_of(multiscale, level, array.shape), _read_plain(array)
    return replace(
        plain,
        location=plain.location and location_of(group),
        has_levels=True,
        level=level,
        channel_names=_channel_names(group),
        **geometry._asdict(),
    )


def _channel_names(group: zarr.Group) -> list[str] | None:
    try:
        channels = ome_attributes(group.attrs)["omero"]["channels"]
        labels = [channel.get("label") for channel in channels]
    except (KeyError, TypeError, AttributeError):  # display settings never make an image unreadable
        return None
    return [str(label or i) for i, label in enumerate(labels)] if any(labels) else None


def _multiscale(group: zarr.Group) -> Mapping[str, Any] | None:
    return next(iter(ome_attributes(group.attrs).get("multiscales", ())), None)


def _finished_provenance(nodes: list[zarr.Array | zarr.Group]) -> dict[str, Any] | None:
    """Return what sepdask recorded about the first node and those around it, if it wrote them.

    An output that is not finished is refused.
    """
    records = [node.attrs.get("sepdask") for node in nodes]
    merged: dict[str, Any] = {}
    for node, record in zip(nodes, records, strict=True):
        if isinstance(record, dict):
            if record.get("complete") is False:
                raise InputError(
                    f"{location_of(node)} is an output that sepdask has not finished, so parts of "
                    "it would read as zeros. Rerun the job that writes it."
                )
            merged = record | merged
    # Viewers save users' own labels inside an image, and the legend is not about those.
    image = records[0] if isinstance(nodes[0], zarr.Group) else next(iter(records[1:]), None)
    if not isinstance(image, dict):
        return None
    # Nor is it about what separates the objects.
    path = location_of(nodes[isinstance(nodes[0], zarr.Array)]).partition("?")[0]
    return {} if "job" not in image and PurePath(path).name == "separation" else merged
