"""What the report of a job's output holds."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import PurePath
from typing import Any

import numpy as np

from sepdask.engine.run import JobReport
from sepdask.errors import InputError
from sepdask.geometry import Region
from sepdask.io.image.image import Image
from sepdask.io.image.opening import SEGMENTATION
from sepdask.io.output.arrays import ShardGrid
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.inventory import Inventory
from sepdask.io.output.notes import read_doubts
from sepdask.io.readers.zarr.images import read_zarr
from sepdask.report import output_pictures as pictures
from sepdask.report import panels
from sepdask.report.job_input import find_input
from sepdask.report.objects import ObjectSizes, objects_close_up
from sepdask.report.output_pictures import Input
from sepdask.report.panels import Legend, Row
from sepdask.report.sample import Piece, ReportSample
from sepdask.report.tubes import TubeFigures, tubes_close_up, tubes_overview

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
    sizes: ObjectSizes | None = None,
    tubes: TubeFigures | None = None,
) -> dict[str, Any]:
    own, kind = inventory.attributes, inventory.attributes["job"]["kind"]
    done = {record.stage: record.finished(folder) for record in inventory.records}
    finished = inventory.finished and all(each.all() for each in done.values())
    legend = None
    if "classes" in own:
        names = {int(value): name for value, name in own.get("class_names", {}).items()}
        legend = Legend(own["classes"], own["background"], names)
    has_labels = legend and own.get("probabilities") != "none"
    levels = list(_levels(f"{folder}{SEGMENTATION if has_labels else ''}"))
    result, record = levels[0], next(r for r in inventory.records if r.arrays[0].path == "0")
    has_input = legend or kind in ("denoise", "objects", "tubes")
    found = find_input(own, result, image, axes, level) if has_input else ""
    finest = _Finest(
        result,
        record.shards,
        done[record.stage],
        ReportSample.of(record.arrays[0], done[record.stage], seed),
        found if isinstance(found, Input) else None,
    )
    content: dict[str, Any] = {
        "kind": f"report of a{'n' * (kind[0] in 'aeiou')} {kind} job",
        "title": PurePath(str(folder)).name,
        "headlines": {f"voxels along {', '.join(result.spatial_axes)}": _box(result.spatial_shape)},
        "finished": finished,
        "doubts": sorted({*read_doubts(folder), *(run.doubts if run else ())}),
        "legend": legend,
        "fractions": {},
        "advice": sizes and sizes.advice,
        "histograms": sizes.histograms(result) if sizes else [],
        "overview": [],
        "close_ups": [],
        "no_input": None if finest.image else found,
        "run": run and replace(run, doubts=()).description(),
        "provenance": _provenance(folder, own, result, done),
    }
    if sizes:
        content["headlines"] = {"objects": f"{sizes.counts.sum():,}"} | content["headlines"]
    channels = range(min(result.n_channels, panels.MAX_CHANNELS))
    if tubes:
        content["headlines"] = tubes.totals | content["headlines"]
        content["histograms"] = tubes.histograms(result)
        content["overview"] = [tubes_overview(levels, finest.image)]
    elif finished:
        content["overview"] = [
            pictures.overview(levels[-1], legend, c, as_mask=kind == "objects") for c in channels
        ]
    else:
        content["headlines"]["shards finished"] = f"{finest.done.sum():,} of {len(finest.done):,}"
    if finest.sample.pieces and legend:
        is_masked = bool(own["job"].get("mask") or own["job"].get("skip_nan"))
        share, parts = finest.classes(legend, is_masked)
        content["headlines"]["of the voxels are objects"] = f"{share:.2%}"
        content |= parts
    elif finest.sample.pieces and kind == "objects":
        content["close_ups"] = finest.objects()
    elif finest.sample.pieces and kind == "tubes":
        content["close_ups"] = finest.tubes()
    elif finest.sample.pieces:
        content["close_ups"] = [finest.values(channel) for channel in channels]
    if run and run.voxels:
        content["headlines"]["million voxels a second"] = f"{run.voxels_per_second / 1e6:,.2f}"
    return content


@dataclass(frozen=True)
class _Finest:
    """The level at full resolution, of whose ``shards`` those that are ``done`` can be read."""

    result: Image
    shards: ShardGrid
    done: np.ndarray
    sample: ReportSample
    image: Input | None

    def classes(self, legend: Legend, is_masked: bool) -> tuple[float, dict[str, Any]]:
        """Return the share of voxels in objects, and the page's class table and close-ups."""
        values = sorted({*legend.classes, 0})
        counts = self.sample.class_counts(self.result, values)
        objects = counts[:, [values.index(value) for value in legend.objects]]
        rows = []
        for title, (frame, box) in _example_pieces(self.sample, objects):
            present = np.isin(self.result.read(box, frame=frame)[0], legend.objects)
            plane = self._plane(frame, box, _fullest(present))
            shown = pictures.classes_close_up(self.result, plane, frame, legend, self.image)
            rows.append(Row(f"{title}: {panels.place_of(self.result, plane, frame)}", shown))
        estimates = zip(values, *self.sample.fractions(counts), strict=True)
        counted = self._how_counted(int(counts.sum()))
        if is_masked and 0 in legend.classes:
            counted += " Voxels outside the mask are 0, and count as that class."
        return objects.sum() / counts.sum(), {
            "fractions": {v: (p, e) for v, p, e in estimates if p or v in legend.classes},
            "sampled": not self.sample.is_everything,
            "counted": counted,
            "close_ups": rows,
        }

    def objects(self) -> list[Row]:
        """Return close-ups of numbered objects."""
        sizes = np.array([[box.size] for _, box in self.sample.pieces])
        filled = sizes - self.sample.class_counts(self.result, [0])
        rows: dict[str, Row] = {}
        for title, (frame, box) in _example_pieces(self.sample, filled):
            plane = self._plane(frame, box, _fullest(self.result.read(box, frame=frame)[0] != 0))
            place = panels.place_of(self.result, plane, frame)
            shown = objects_close_up(self.result, plane, frame, self.image)
            rows.setdefault(place, Row(f"{title}: {place}", shown))
        return list(rows.values())

    def tubes(self) -> list[Row]:
        """Return close-ups of centrelines."""
        sizes = np.array([[box.size] for _, box in self.sample.pieces])
        examples = _example_pieces(self.sample, sizes - self.sample.class_counts(self.result, [0]))
        rows = (
            tubes_close_up(self.result, box, self._finished_around(frame, box), frame, self.image)
            for _, (frame, box) in examples
        )
        return list({row.title: row for row in rows}.values())

    def values(self, channel: int) -> Row:
        """Return a close-up of one channel, where it has most contrast."""
        some = self.sample.pieces[:: -(-len(self.sample.pieces) // 32)]
        frame, box = max(some, key=lambda piece: _contrast(self.result, piece, channel))
        plane = self._plane(frame, box, np.array(box.shape) // 2)
        shown = pictures.values_close_up(self.result, plane, frame, channel, self.image)
        return Row(f"Channel {channel}: {panels.place_of(self.result, plane, frame)}", shown)

    def _plane(self, frame: int, box: Region, centre: np.ndarray) -> Region:
        within = self._finished_around(frame, box)
        return panels.plane_around(np.add(box.start, centre).tolist(), within)

    def _finished_around(self, frame: int, box: Region) -> Region:
        _, shard = self.shards.locate(self.shards.number(frame, self.shards.index(box)))
        return Region.whole(self.result.spatial_shape) if self.done.all() else shard

    def _how_counted(self, voxels: int) -> str:
        where = "at full resolution" if self.done.all() else "of the finished shards"
        if self.sample.is_everything:
            return f"Counted over all {voxels:,} voxels {where}."
        return (
            f"Estimated from {len(self.sample.pieces):,} boxes drawn at random, with {voxels:,} "
            f"voxels {where}. A class that lies in few places may be missed."
        )


def _levels(location: str) -> Iterator[Image]:
    yield Image(read_zarr(location, 0, unfinished=True))
    with suppress(InputError):  # which is how the reader says that there are no more
        for level in count(1):
            yield Image(read_zarr(location, level, unfinished=True))


def _example_pieces(sample: ReportSample, objects: np.ndarray) -> Iterator[tuple[str, Piece]]:
    """Yield the boxes with the most, a median number and the fewest objects, with titles."""
    density = objects.sum(axis=1) / [box.size for _, box in sample.pieces]
    order = np.argsort(density, kind="stable").tolist()
    order = [i for i in order if density[i]] or order[:1]
    titles = {order[0]: "With few objects", order[len(order) // 2]: "With some objects"}
    titles[order[-1]] = "With many objects" if density.any() else "No objects were found"
    return ((titles[i], sample.pieces[i]) for i in reversed(order) if i in titles)


def _fullest(present: np.ndarray) -> np.ndarray:
    """Return the centre of a box; in 3D, that of its plane with the most objects."""
    centre = np.array(present.shape) // 2
    if present.ndim == 3:
        centre[0] = present.sum(axis=(1, 2)).argmax()
    return centre


def _contrast(result: Image, piece: Piece, channel: int) -> float:
    values = result.read(piece[1], channels=[channel], frame=piece[0])
    low, high = panels.limits_of(values.ravel()[::7])
    return (high - low) * math.sqrt(piece[1].size)


def _provenance(
    folder: OutputFolder, own: Mapping[str, Any], result: Image, done: Mapping[str, np.ndarray]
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
    rows |= {name: _text(own[name]) for name in ("threshold", "region") if name in own}
    rows |= {f"noise in channel {c}": _text(n) for c, n in enumerate(own.get("noise", []))}
    for name, value in own["job"].items():
        if isinstance(value, dict) and "pixels" in value:
            rows[name] = value.get("location") or "an array"
            kept = ("axes", "shape", "dtype", "pixels")
            rows[f"{name}'s fingerprint"] = _text({key: value.get(key) for key in kept})
        elif value is not None and name not in ("kind", "threshold"):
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
