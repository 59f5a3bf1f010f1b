"""What the report of a job's output holds."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import PurePath
from typing import Any

import numpy as np

from sepdask.engine.inventory import Inventory
from sepdask.engine.run import JobReport
from sepdask.errors import InputError
from sepdask.geometry import Region
from sepdask.io.images import SEGMENTATION
from sepdask.io.output import VERSIONS
from sepdask.io.output_folder import OutputFolder
from sepdask.io.source import Source
from sepdask.io.zarr_images import read_zarr
from sepdask.report import output_pictures as pictures
from sepdask.report import panels
from sepdask.report.job_input import find_input
from sepdask.report.output_pictures import Input
from sepdask.report.panels import Legend, Row
from sepdask.report.sample import Piece, Sample

_MOST_CHANNELS = 4
_LONGEST_VALUE = 400


def output_content(
    folder: OutputFolder,
    inventory: Inventory,
    run: JobReport | None,
    *,
    image: Any,
    axes: str | None,
    level: int | None,
    seed: int,
) -> dict[str, Any]:
    own, records = inventory.attributes, inventory.records
    done = {record.stage: record.finished(folder) for record in records}
    finished = inventory.finished and all(each.all() for each in done.values())
    legend = None
    if "classes" in own:
        names = {int(value): name for value, name in own.get("class_names", {}).items()}
        legend = Legend(own["classes"], own["background"], names)
    has_labels = legend and own.get("probabilities") != "none"
    levels = list(_levels(f"{folder}{SEGMENTATION if has_labels else ''}"))
    result = levels[0]
    found = find_input(own["job"], result, image, axes, level)
    source = found if isinstance(found, Input) else None
    finest = next(r for r in records if any(a.path == "0" for a in r.arrays))
    is_done = done[finest.stage]
    sample = Sample.of(finest.arrays[0], is_done, seed)
    content: dict[str, Any] = {
        "kind": f"report of a {own['job']['kind']} job",
        "title": PurePath(str(folder)).name,
        "headlines": {f"voxels along {', '.join(result.spatial_axes)}": _box(result.spatial_shape)},
        "finished": finished,
        "legend": legend,
        "fractions": {},
        "overview": [],
        "close_ups": [],
        "no_input": None if source else found,
        "run": run and run.description(),
        "provenance": _provenance(folder, own, result, done),
    }
    if not finished:
        content["headlines"]["shards finished"] = f"{is_done.sum():,} of {len(is_done):,}"
    elif legend:
        content["overview"] = [pictures.overview(levels[-1], legend)]
    else:
        channels = range(min(result.n_channels, _MOST_CHANNELS))
        content["overview"] = [pictures.overview(levels[-1], None, c) for c in channels]

    def plane_around(piece: Piece, centre: np.ndarray) -> Region:
        shards = finest.shards
        shard = shards.locate(shards.number(piece[0], shards.index(piece[1])))[1]
        within = Region.whole(result.spatial_shape) if is_done.all() else shard
        return panels.plane_around(np.add(piece[1].start, centre).tolist(), within)

    if sample.pieces and legend:
        values = sorted({*legend.classes, 0} if own["job"].get("mask") else legend.classes)
        counts = sample.class_counts(result, values)
        content |= _fractions(sample, counts, values, finished)
        objects = [values.index(value) for value in legend.objects]
        share = counts[:, objects].sum() / counts.sum()
        content["headlines"]["of the voxels are objects"] = f"{share:.2%}"
        for title, piece in _telling_pieces(sample, counts[:, objects]):
            present = np.isin(result.read(piece[1], frame=piece[0])[0], legend.objects)
            plane = plane_around(piece, _fullest(present))
            row = pictures.classes_close_up(result, plane, piece[0], legend, source)
            content["close_ups"].append(
                Row(f"{title}: {panels.place_of(result, plane, piece[0])}", row)
            )
    elif sample.pieces:
        some = sample.pieces[:: -(-len(sample.pieces) // 32)]
        for channel in range(min(result.n_channels, _MOST_CHANNELS)):
            piece = max(some, key=lambda p: _contrast(result, p, channel))
            plane = plane_around(piece, np.array(piece[1].shape) // 2)
            before = source if own["job"]["kind"] == "denoise" else None
            row = pictures.values_close_up(result, plane, piece[0], channel, before)
            title = f"Channel {channel}: {panels.place_of(result, plane, piece[0])}"
            content["close_ups"].append(Row(title, row))
    if not legend and own["job"]["kind"] != "denoise":
        content["no_input"] = None
    if run and run.voxels:
        content["headlines"]["million voxels a second"] = f"{run.voxels_per_second / 1e6:,.2f}"
    return content


def _levels(location: str) -> Iterator[Source]:
    yield Source(read_zarr(location, 0, unfinished=True))
    with suppress(InputError):  # which is how the reader says that there are no more
        for level in count(1):
            yield Source(read_zarr(location, level, unfinished=True))


def _fractions(
    sample: Sample, counts: np.ndarray, values: list[int], finished: bool
) -> dict[str, Any]:
    shares, errors = sample.fractions(counts)
    where = "at full resolution" if finished else "of the finished shards"
    counted = f"Counted over all {counts.sum():,} voxels {where}."
    if not sample.is_everything:
        counted = (
            f"Estimated from {len(sample.pieces):,} boxes drawn at random, with {counts.sum():,} "
            f"voxels {where}. A class that lies in few places may be missed."
        )
    return {
        "fractions": dict(zip(values, zip(shares, errors, strict=True), strict=True)),
        "sampled": not sample.is_everything,
        "counted": counted,
    }


def _telling_pieces(sample: Sample, objects: np.ndarray) -> Iterator[tuple[str, Piece]]:
    """Not only the best: also a middling one, and the emptiest, where false objects show."""
    density = objects.sum(axis=1) / [box.size for _, box in sample.pieces]
    order = np.argsort(density, kind="stable").tolist()
    order = [i for i in order if density[i]] or order[:1]
    titles = {order[0]: "With few objects", order[len(order) // 2]: "Typical"}
    titles[order[-1]] = "With many objects" if density.any() else "No objects were found"
    return ((titles[i], sample.pieces[i]) for i in reversed(order) if i in titles)


def _fullest(present: np.ndarray) -> np.ndarray:
    """The middle of a box; in 3D, of its plane with the most objects."""
    centre = np.array(present.shape) // 2
    if present.ndim == 3:
        centre[0] = present.sum(axis=(1, 2)).argmax()
    return centre


def _contrast(result: Source, piece: Piece, channel: int) -> float:
    values = result.read(piece[1], channels=[channel], frame=piece[0])
    low, high = panels.limits_of(values.ravel()[::7])
    return (high - low) * math.sqrt(piece[1].size)


def _provenance(
    folder: OutputFolder, own: Mapping[str, Any], result: Source, done: Mapping[str, np.ndarray]
) -> dict[str, str]:
    rows = {
        "output": str(folder),
        "sizes": f"{_text(result.sizes)}; {result.dtype}",
        "voxel size": ", ".join(
            f"{axis} {result.scale.get(axis, 1):.6g} {result.units.get(axis, '')}".strip()
            for axis in result.spatial_axes
        ),
        "storage": f"chunks of {_box(own['chunk'])} in shards of {_box(own['shard'])}",
        "finished shards": ", ".join(f"{s} {d.sum():,} of {len(d):,}" for s, d in done.items()),
    }
    rows |= {f"noise in channel {c}": _text(n) for c, n in enumerate(own.get("noise", []))}
    for name, value in own["job"].items():
        if isinstance(value, dict) and "pixels" in value:
            rows[name] = value.get("location") or "an array"
            kept = ("axes", "shape", "dtype", "pixels")
            rows[f"{name}'s fingerprint"] = _text({key: value.get(key) for key in kept})
        elif value is not None and name not in ("kind", VERSIONS):
            rows["model's SHA-256" if name == "model" else name] = _text(value)
    return rows | {"made with": _text({"sepdask": own.get("version")} | own.get("libraries", {}))}


def _text(value: Any) -> str:
    if isinstance(value, dict):
        parts = (
            f"{k} ({_text(v)})" if isinstance(v, dict) else f"{k} {_text(v)}"
            for k, v in value.items()
        )
        return ", ".join(parts)
    if isinstance(value, float):
        return f"{value:.6g}"
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _box(shape: Any) -> str:
    return "×".join(map(str, shape))
