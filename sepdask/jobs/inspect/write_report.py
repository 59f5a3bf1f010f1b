"""Describe a model or a job's output in one HTML file."""

import json
import os
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from sepdask.engine.run import JobReport
from sepdask.errors import InputError, without_credentials
from sepdask.filters.archive import StrPath, located
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.inventory import Inventory, take_inventory
from sepdask.jobs.inspect.spec import WriteReport
from sepdask.jobs.measure.objects.sizes import EDGES, merging_advice
from sepdask.jobs.measure.objects.totals import Totals
from sepdask.jobs.measure.tubes.graph import Graph
from sepdask.jobs.measure.tubes.totals import Totals as TubeTotals
from sepdask.jobs.measure.tubes.totals import described
from sepdask.jobs.train.inputs import TrainingImages
from sepdask.jobs.train.labels import label_sources, open_labels
from sepdask.learn.sampling.labels import Labelling
from sepdask.learn.sampling.resampled import resampled_labelling
from sepdask.models.loading import load_model
from sepdask.models.model import Model
from sepdask.models.spacing import resampling_steps
from sepdask.report.model import Assessment, model_content
from sepdask.report.objects import ObjectSizes
from sepdask.report.output import output_content
from sepdask.report.page import report_destination, write_page
from sepdask.report.tubes import TubeFigures
from sepdask.storage.local import expand_path


def run(spec: WriteReport) -> Path:
    """Write the report of a model or of an output, and return its path."""
    subject, images, labels, masks = spec.subject, spec.images, spec.labels, spec.masks
    label_options = {"zero": spec.zero, "offsets": spec.offsets, "trace_units": spec.trace_units}
    for_labels = label_options | {
        "masks": masks,
        "held_out": spec.held_out,
        "voxel_size": spec.voxel_size,
    }
    place = subject.output if isinstance(subject, JobReport) else subject
    path = report_destination(spec.out, _flattened([place, images, labels, masks]))
    if not isinstance(place, Model | str | os.PathLike):
        raise InputError(
            f"There is no report for a {type(subject).__name__}. Give a model, an output, or "
            "what a job returned (not a dry run)."
        )
    if not isinstance(place, Model) and (output := _as_output(place)):
        _refuse_unused("an output", labels=labels, **for_labels)
        if len(given := list(_flattened(images))) != 1:
            raise InputError(f"An output has one image, but {len(given)} were given.")
        folder, inventory = output
        if isinstance(subject, JobReport):
            _refuse_unused("what a job returned", run=spec.run)
            timing: JobReport | None = subject
        else:
            timing = None if spec.run is None else _read_run(spec.run, inventory.attributes["job"])
        content = output_content(
            folder,
            inventory,
            timing,
            image=given[0],
            axes=spec.axes,
            level=spec.level,
            seed=spec.seed,
            sizes=_object_sizes(folder, inventory),
            tubes=_tube_figures(folder, inventory),
        )
        write_page(path, "output.html", content)
        return path

    model = load_model(place)
    _refuse_unused("a model", run=spec.run)
    name = None if isinstance(place, Model) else without_credentials(str(located(place)))
    content = model_content(model, name)
    if images is None and labels is None:
        _refuse_unused("a model without labels", **for_labels)
    else:
        labelling = _labelling(model, images, labels, masks, label_options, **spec.reading)
        read = [s for e in labelling.examples for s in (e.image, e.mask)] + label_sources(labelling)
        steps = [
            resampling_steps(model, e.image.voxel_size, e.image.name) for e in labelling.examples
        ]
        labelling = resampled_labelling(labelling, steps)
        if len(model.axes) < len(labelling.examples[0].image.spatial_axes):
            model = model.one_slice_deep()
        with spec.connect(read) as cluster:
            assessment = Assessment(model, labelling, spec.held_out, spec.seed, spec.progress)
            content = assessment.added_to(content, cluster)
    write_page(path, "model.html", content)
    return path


def _flattened(given: Any) -> Iterator[Any]:
    if isinstance(given, list | tuple):
        for item in given:
            yield from _flattened(item)
    else:
        yield given


def _as_output(place: StrPath) -> tuple[OutputFolder, Inventory] | None:
    """Return the output at ``place``, or None if that may be a model's file."""
    target = located(place)
    if target.is_file() if isinstance(target, Path) else target.is_web or not target.is_dir():
        return None
    folder = OutputFolder.at(place)
    if not (inventory := take_inventory(folder)):
        raise InputError(f"There is no model, and no sepdask output, at {place}.")
    if inventory.damaged:
        raise InputError(f"The metadata of {folder} is damaged. Run 'sepdask verify --repair'.")
    return folder, inventory


def _object_sizes(folder: OutputFolder, inventory: Inventory) -> ObjectSizes | None:
    job = inventory.attributes["job"]
    if job["kind"] != "objects" or not inventory.finished:
        return None
    totals = Totals.of(folder)
    sizes = totals.count_and_sizes()[1]
    sizes = totals.sizes() if sizes is None else sizes
    advice = merging_advice(sizes, job.get("split", "none")) if totals.merged else None
    return ObjectSizes(EDGES, sizes[0], sizes[1], advice)


def _tube_figures(folder: OutputFolder, inventory: Inventory) -> TubeFigures | None:
    if inventory.attributes["job"]["kind"] != "tubes" or not inventory.finished:
        return None
    graph = Graph.of_output(folder)
    lengths, weighted, _ = graph.measures[graph.measures[:, 0] > 0].T
    counts = graph.counts() if len(lengths) else None
    totals = described(TubeTotals.of(graph).whole(), counts, graph.selection.unit)
    return TubeFigures(totals, lengths, weighted / lengths)


def _refuse_unused(subject: str, **options: Any) -> None:
    if names := [name for name, v in options.items() if v is not None and v is not False]:
        raise InputError(f"The report of {subject} takes no {' or '.join(names)}. Leave it out.")


def _labelling(
    model: Model,
    images: Any,
    labels: Any,
    masks: Any,
    label_options: dict[str, Any],
    **reading: Any,
) -> Labelling:
    if images is None or labels is None:
        raise InputError("Scores need both images and labels (--image and --labels). Give both.")
    inputs = TrainingImages.open(images, masks, channel=None, **reading)
    for source in inputs.sources:
        model.expected.check_axes(source.spatial_axes, source.name)
        model.expected.check_channels(source.n_channels, source.channel_names, source.name)
    labelling = open_labels(
        inputs,
        labels,
        **label_options,
        names=model.class_names,
        axes=reading["axes"],
        level=reading["level"],
    )
    zero = "background" if 0 in model.classes else "unlabelled"
    return replace(labelling, zero=labelling.zero or zero)


def _read_run(run: StrPath, job: dict[str, Any]) -> JobReport:
    try:
        printed = json.loads(expand_path(run).read_bytes())
        report = JobReport(**{f.name: printed[f.name] for f in fields(JobReport) if not f.kw_only})
        report.description()  # which fails on fields of the wrong type
        ran = printed["provenance"]["job"]
    except OSError as error:
        raise InputError(f"{run} cannot be read: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise InputError(
            f"{run} is not what a job such as 'sepdask segment' prints with --json."
        ) from error
    if ran != job:
        raise InputError(f"{run} is from another job than this output's. Give that job's --json.")
    return report
