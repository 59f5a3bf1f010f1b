"""Checks of the segmentation of an input that repeats. Each exits if it fails."""

import sys
from pathlib import Path

import numpy as np
import zarr

import sepdask as sd
from benchmarks.vessel_store import PATTERN, vessel_mask
from sepdask.geometry import Region
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.inventory import take_inventory

_EDGE = 64  # voxels; further than any of the models reaches, and a whole number of pooled cells
_LEAST_F1 = 0.9


def check_repeats(out: Path, period: int) -> dict:
    """Compare the files of all shards that lie whole periods apart, and away from the edges.

    Return, for each array, how many files equalled an earlier one, and how many differ.
    """
    folder, counts = OutputFolder.at(out), {}
    for level, record in enumerate(take_inventory(folder).records):
        for array in record.arrays:
            firsts, equal = {}, 0
            for number, shard in enumerate(array.shards.space):
                around = shard.padded([_EDGE] * 3)
                if around != shard.grown([_EDGE] * 3, array.spatial_shape):
                    continue
                phase = tuple(at % (period >> level) for at in shard.start)
                stored = folder.read(array.key(number))
                equal += phase in firsts
                if firsts.setdefault(phase, stored) != stored:
                    sys.exit(f"{array.key(number)} differs from an earlier repeat.")
            if len(set(firsts.values())) < len(firsts):
                sys.exit(f"Shards of {array.path} are equal though their input is not.")
            counts[array.path] = {"equal": equal, "distinct": len(firsts)}
    if not any(count["equal"] for count in counts.values()):
        sys.exit("The volume is too small to hold two repeats.")
    return counts


def check_one_repeat(source: Path, model_file: Path, out: Path, period: int) -> dict:
    """Compare the last repeat with the truth, and a corner of its blocks with `predict_proba`."""
    group = zarr.open_group(out, mode="r")
    labels = group["labels/segmentation"] if "labels" in group else group
    fine, truth = labels["0"], vessel_mask()
    corner = [max(n // period - 1, 0) * period for n in fine.shape]
    both = found = 0
    cells = list(Region.whole((period,) * 3).shifted(corner).cells(PATTERN))
    for cell in cells:
        mask = fine[cell.slices] != 0
        both, found = both + np.count_nonzero(mask & truth), found + np.count_nonzero(mask)
    if (f1 := 2 * both / (found + len(cells) * truth.sum())) < _LEAST_F1:
        sys.exit(f"The F1 is only {f1:.3f}.")
    model = sd.load(model_file)
    box = Region.whole((128,) * 3).shifted([at + period // 2 - 64 for at in corner])
    around = box.padded([_EDGE] * 3)
    scores = model.predict_proba(zarr.open_array(source, mode="r")[around.slices])[1]
    expected = scores[box.relative_to(around).slices] >= np.float32(model.threshold)
    halved = labels["1"][*(slice(s.start // 2, s.stop // 2) for s in box.slices)]
    if not expected.any() or (fine[box.slices] != expected).any():
        sys.exit(f"The labels in {box} are not those of predict_proba.")
    if (halved != expected.reshape([64, 2] * 3).max(axis=(1, 3, 5))).any():
        sys.exit(f"Level 1 is wrong in {box}.")
    return {"f1": round(float(f1), 4), "equal to predict_proba in": str(box)}
