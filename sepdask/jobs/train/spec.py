"""The declaration of `train`."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

from sepdask.errors import InputError
from sepdask.jobs.declaration.base import JobSpec, Summary, declare
from sepdask.jobs.declaration.groups import ClusterOptions, InputOptions, Overwrite
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import (
    Bank,
    Channels,
    ImageInputs,
    Masks,
    Model,
    Offsets,
    Seed,
    Shape,
    StrPath,
    TraceUnits,
    Zero,
)


def _parse_names(flag: str, text: str) -> dict[int, str] | list[str]:
    parts = [part.strip() for part in text.split(",")]
    if "=" not in text:
        return parts
    pairs = (part.partition("=") for part in parts)
    named = {int(value): name.strip() for value, _, name in pairs if value.strip().isdecimal()}
    if len(named) < len(parts):
        raise InputError(
            f"{flag} is {text!r}, but must name each class once, as in 1=background,2=axon."
        )
    return named


class Train(JobSpec[Model], InputOptions, ClusterOptions):
    """Learn a model from labelled images of any size.

    Images, labels and masks are each one item or a list, paired in order. The model does not
    depend on the cluster.
    """

    not_a_step = "Train once, with 'sepdask train', and give that file as a segment step's model."

    images: Annotated[Any, Option("PATH", place="input", is_repeated=True, flag="--image")]
    """The images."""
    labels: ImageInputs
    """The labels of each image, or several for one: a label image or a crop of one, an ilastik
    project, Fiji ROIs, QuPath GeoJSON, a Labkit labeling, SWC, or points in CSV or XML."""
    _: KW_ONLY
    out: Annotated[StrPath | None, Option("MODEL", place="output", is_required_flag=True)] = None
    """The file to save the model in. It is checked before training starts."""
    masks: Masks = None
    """For each image, learn only where this is not zero."""
    classifier: Annotated[Any, Option("multiscale|deep|mlp|logistic|forest")] = None
    """The kind of classifier: the small or the large network, or one on learned filters. By
    default multiscale, or mlp if bank, filters, size, rank or samples is given. In Python, also a
    scikit-learn classifier, whose copy is fitted."""
    bank: Annotated[Bank | Model | StrPath | None, Option("FILE", place="input")] = None
    """A bank or a model, whose filters are reused. With rank, they are made separable first.
    A multi-scale network given here is trained further, which for strokes takes seconds."""
    filters: Annotated[int | None, Option("J")] = None
    """How many filters to learn. By default 121 in 2D and 49 in 3D."""
    size: Shape = None
    """The filters' size. By default 21 in 2D and 13 in 3D, and less where voxels are longer."""
    rank: Annotated[int | None, Option("K")] = None
    """How many separable filters replace the learned ones. By default 25 in 2D and 16 in 3D."""
    samples: Annotated[int | None, Option("N", minimum=1000)] = None
    """About how many labelled voxels to fit to, evenly from each class. Not for networks."""
    steps: Annotated[int | None, Option("N")] = None
    """For networks: the length of training. By default it follows from the amount of labels."""
    minutes: Annotated[float | None, Option("M")] = None
    """For networks: end training after this long."""
    replicas: Annotated[int | None, Option("N")] = None
    """For networks: how many copies train at once. By default 2."""
    augment: bool = True
    """For networks: mirror the patches, and vary their brightness and noise."""
    channel: Channels = None
    """The channels to use, by name or by index from 0. By default all."""
    zero: Zero = None
    """What 0 means in the labels. Needed if they have more than one other value."""
    background: Annotated[int | None, Option("V")] = None
    """The class that is not wanted. By default one named "background" or "bg", or the lowest."""
    names: Annotated[
        Mapping[int, str] | Sequence[str] | None, Option("V=NAME,...", parse=_parse_names)
    ] = None
    """Names for the classes, by value or in order. By default those in the labels' files."""
    offsets: Offsets = None
    """For each item of labels, the index in the image of its first voxel. None or auto for one
    that is as large as the image, or has coordinates that place it."""
    trace_units: TraceUnits = None
    """The units of SWC traces, and of points in CSV, which by default are voxels."""
    per_slice: bool = False
    """Train a 2D model on the slices of stacks."""
    seed: Seed = 0
    """The seed of every random choice."""
    checkpoint: Annotated[StrPath | None, Option("FILE", place="output")] = None
    """A file that keeps the progress of learning, from which the same call resumes."""
    overwrite: Overwrite = False
    """Replace an existing model. No other kind of file is replaced."""

    def execute(self) -> Model:
        from sepdask.jobs.train.job import run

        return run(self)

    def summarise(self, result: Model) -> Summary:
        shown = ("axes", "channels", "classes", "background", "threshold", "doubts")
        fields = {"model": self.out} | {name: getattr(result, name) for name in shown}
        classes = list(result.classes)
        lines = [f"Saved {self.out}: classes {classes}, threshold {result.threshold:.3f}"]
        if score := result.held_out:
            fields["held_out"] = {
                "f1": score.f1,
                "precision": score.precision,
                "recall": score.recall,
            }
        if names := result.class_names:
            fields["class_names"] = {str(value): name for value, name in names.items()}
            listed = ", ".join(f"{value} is {name}" for value, name in names.items())
            lines.append(f"{listed}. The background is {result.background}.")
        if score:
            lines += filter(None, [f"On held-out labels: {score}", score.advice()])
        if result.instances:
            lines.append(f"Objects: {result.instances}. `sepdask objects` will split them.")
        return Summary(fields, lines)


train = declare(Train, "train")
