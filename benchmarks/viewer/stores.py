"""A small specimen of bright balls, far from the origin of a store that is otherwise empty."""

import numpy as np
import zarr

SPACING, ORIGIN = (2.0, 0.5, 0.4), (-30.0, 1000.0, 250.0)  # micrometres
PITCH, RADIUS = 64, 6.0  # voxels between the balls' centres along y and x, and micrometres


def specimen(shape):
    """A noisy image, and the mask of its balls. Those are centred in the middle slice."""
    z, y, x = np.ogrid[tuple(map(slice, shape))]
    offsets = (z - shape[0] // 2, y % PITCH - PITCH // 2, x % PITCH - PITCH // 2)
    truth = sum((step * each) ** 2 for step, each in zip(SPACING, offsets, strict=True)) < RADIUS**2
    noise = np.random.default_rng(0).integers(0, 120, shape, np.uint16)
    return 300 + noise + np.uint16(200) * truth, truth


def sparse_store(path, shape, corner, image, levels=1):
    """Write an OME-Zarr of ``shape`` that holds only ``image``, at ``corner``."""
    group, datasets = zarr.create_group(path), []
    for level in range(levels):
        steps = np.array([2 ** max(level - 2, 0), 2**level, 2**level])
        own = tuple((-(np.negative(shape) // steps)).tolist())
        chunks = (min(own[0], 32), 128, 128)
        array = group.create_array(
            str(level), shape=own, dtype="u2", chunks=chunks, dimension_names="zyx"
        )
        part, start = image[tuple(slice(None, None, step) for step in steps)], corner // steps
        array[tuple(map(slice, start, start + part.shape))] = part
        transforms = [
            {"type": "scale", "scale": (steps * SPACING).tolist()},
            {"type": "translation", "translation": (ORIGIN + (steps - 1) / 2 * SPACING).tolist()},
        ]
        datasets.append({"path": str(level), "coordinateTransformations": transforms})
    axes = [{"name": axis, "type": "space", "unit": "micrometer"} for axis in "zyx"]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}
    return path
