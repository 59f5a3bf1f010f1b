"""Check from a sample that an image holds labels, and that its background can be told."""

import math
from contextlib import suppress
from itertools import islice

import numpy as np

from sepdask.errors import InputError, UnreadableError
from sepdask.geometry import Grid, Shape, random_boxes
from sepdask.io.image.coarse_masks import unstretched
from sepdask.io.image.image import Image
from sepdask.io.image.lazy import grouped_chunks
from sepdask.io.image.sampling import sample_boxes
from sepdask.io.readers.zarr.label_images import declares_labels, label_groups
from sepdask.io.readers.zarr.reader import ZarrReader

_BOX_VOXELS, _MAX_DECODED, _BOXES = 2**18, 2**26, 4
_SPARSE_BOX_VOXELS = 2**12
_MAX_INSPECTED = 2**20  # voxels of a box
_MIN_GREY_LEVELS = 12  # fewer may be the classes of a speckled segmentation


def refuse_intensities(
    image: Image, remedy: str = "Segment or threshold it first.", *, is_sparse: bool = False
) -> None:
    """Refuse an image whose values look like intensities or probabilities, and not like labels."""
    image = unstretched(image)
    if image.dtype == bool or declares_labels(image.stored):
        return
    if not {"is_probability", "from_probabilities"} & set(image.stored.provenance or ()):
        box, tries = _sample_size(image)
        if is_sparse and isinstance(image.stored.pixels, ZarrReader):  # read little but its files
            box = grouped_chunks([image], _SPARSE_BOX_VOXELS)
        sampled = islice(sample_boxes(image, box, tries=tries, is_sparse=is_sparse), _BOXES)
        if not _looks_like_intensities([_fullest_rows(found.data[0]) for found in sampled]):
            return
    if names := list(label_groups(image.stored)):
        remedy = f"Give one of its label images, such as {image.location}/labels/{names[0]}."
    raise InputError(
        f"{image.name} looks like intensities or probabilities, but labels are needed: too many of "
        f"its values vary within an object. {remedy} If it does hold labels, mark it so with "
        "`sepdask convert --labels`, and give that copy."
    )


def counts_without_zero(image: Image) -> dict[int, int]:
    """Count each value in a sample, if it has several and no 0. Otherwise return {}."""
    image = unstretched(image)
    if image.dtype == bool or "classes" in (image.stored.provenance or {}):
        return {}
    box, tries = _sample_size(image)
    counts: dict[int, int] = {}
    for frame, region in random_boxes(
        Grid(image.spatial_shape, box), tries, n_frames=image.n_frames
    ):
        with suppress(UnreadableError):  # the job itself reports that
            data = image.read(region, frame=frame)
            if not data.all():
                return {}
            for value, count in zip(*np.unique(data, return_counts=True), strict=True):
                counts[value.item()] = counts.get(value.item(), 0) + int(count)
        if len(counts) > _MAX_INSPECTED:
            break
    return dict(sorted(counts.items())) if len(counts) > 1 else {}


def refuse_mask_without_zero(mask: Image | None) -> None:
    """Refuse a mask of several values and no 0, such as ilastik's, as it would keep every voxel."""
    if mask is not None and (counts := counts_without_zero(mask)):
        raise InputError(
            f"The mask ({mask.name}) holds {listed(counts)} but no 0, so all of it would count as "
            "inside. Give a mask that is 0 outside. To make one from the value that means inside, "
            f"run `sepdask objects MASK --label {max(counts)} --out NEW.ome.zarr`."
        )


def listed(counts: dict[int, int]) -> str:
    """The first few values, for a message."""
    return "the values " + ", ".join(map(str, islice(counts, 6))) + ", ..." * (len(counts) > 6)


def _sample_size(image: Image) -> tuple[Shape, int]:
    """A box of whole chunks, and how many of those may be read."""
    box = grouped_chunks([image], _BOX_VOXELS)
    return box, max(_MAX_DECODED // math.prod(box), 1)


def _fullest_rows(values: np.ndarray) -> np.ndarray:
    """About `_MAX_INSPECTED` voxels at most: the run of rows with the fewest zeros."""
    rows = values.reshape(-1, values.shape[-1])
    count = max(_MAX_INSPECTED // rows.shape[1], 3)
    if len(rows) <= count:
        return values
    filled = np.count_nonzero(rows, axis=1).cumsum()
    first = int((filled[count:] - filled[:-count]).argmax())
    return rows[first : first + count]


def _looks_like_intensities(boxes: list[np.ndarray]) -> bool:
    """Whether most values occur mainly in tiny patches that touch other values.

    An object's voxels share its label with their neighbours, however many objects there are. Each
    value has one vote, so wide areas of 0 or of a saturated value do not hide the rest.
    """
    if not boxes:
        return False
    values, is_speck = [], []
    for box in boxes:
        padded = np.pad(box, [(0, 0)] * (box.ndim - 2) + [(1, 1)] * 2)
        inner = slice(1, -1)
        sides = [padded[..., inner, 2:], padded[..., inner, :-2]]
        sides += [padded[..., 2:, inner], padded[..., :-2, inner]]
        n_equal = np.sum([side == box for side in sides], axis=0, dtype=np.uint8)
        n_filled = np.sum([side != 0 for side in sides], axis=0, dtype=np.uint8)
        values.append(box[box != 0])
        is_speck.append(((n_equal <= 1) & (n_filled > n_equal))[box != 0])
    levels, which = np.unique(np.concatenate(values), return_inverse=True)
    if len(levels) < _MIN_GREY_LEVELS:
        return False
    return bool(np.median(np.bincount(which, np.concatenate(is_speck)) / np.bincount(which)) > 0.5)
