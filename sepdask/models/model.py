"""A trained model: everything that is needed to turn voxels into classes."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from sepdask.display import card
from sepdask.errors import InputError, check_bool, whole_number
from sepdask.filters.archive import Archive, StrPath
from sepdask.filters.banks import first_filters
from sepdask.filters.mosaic import coloured_mosaic
from sepdask.geometry import Region, Shape
from sepdask.kernels import buffers
from sepdask.kernels.boxes import copy_box
from sepdask.kernels.classify.pointwise import decide, to_bytes, to_probabilities
from sepdask.kernels.padding import Padding
from sepdask.kernels.resize import Resize
from sepdask.kernels.separable.program import NUMERICS_VERSION
from sepdask.models.classifiers.dense import DenseClassifier
from sepdask.models.classifiers.estimator import EstimatorClassifier
from sepdask.models.classifiers.network import NetworkClassifier
from sepdask.models.decisions import Decision
from sepdask.models.features import Features
from sepdask.models.held_out_score import HeldOutScore
from sepdask.models.inputs import ExpectedInput, channel_names_of, voxel_size_of
from sepdask.models.instances import SEPARATION, Instances
from sepdask.models.intensity.adaptation import Adaptation, may_be_padded
from sepdask.models.intensity.arrays import adapt_to_array
from sepdask.models.intensity.profiles import TrainingProfiles
from sepdask.models.intensity.quantiles import INTENSITY_QUANTILES
from sepdask.models.limits import MAX_REACH
from sepdask.models.spacing import resampling_steps
from sepdask.overlap import Stencil, is_xarray, like, real_array

MAX_CLASS_VALUE = 2**32 - 1
_STORED_AS_ZERO = {"none": 1.0, "uint8": 0.5 / 255, "float32": 0.0}


class Classifier(Protocol):
    """Gives a probability for each class; for two classes, only that of the foreground."""

    @property
    def name(self) -> str: ...

    @property
    def n_inputs(self) -> int: ...

    @property
    def n_outputs(self) -> int: ...

    def sweep(
        self, features: Features, data: np.ndarray, region: Region, keep: np.ndarray | None
    ) -> Iterator[tuple[Region, np.ndarray]]: ...

    def to_archive(self) -> Archive: ...


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """What ``sepdask.train`` returns and ``sepdask.load`` reads.

    Public: ``predict_proba``, ``save``, and the attributes ``axes``, ``channels``, ``voxel_size``,
    ``classes``, ``class_names``, ``channel_names``, ``background``, ``threshold``, ``doubts`` and
    ``held_out`` (a network's ``f1``, ``precision`` and ``recall`` on held-out labels, or None).
    A voxel is background unless the other classes together have a probability of at least
    ``threshold``; then it is the likeliest of those.
    """

    features: Features
    classifier: Classifier
    n_channels: int  # of the images that it was trained on
    channels: tuple[int, ...]  # those of them that it reads
    classes: tuple[int, ...]
    background: int
    threshold: float
    voxel_size: tuple[float, ...] | None = None
    class_names: dict[int, str] | None = None  # of some or all of the classes
    channel_names: tuple[str, ...] | None = None  # of all n_channels
    profiles: TrainingProfiles | None = None  # the intensities of each training image
    # What earlier files hold instead: each channel's INTENSITY_QUANTILES over all of them.
    intensities: tuple[tuple[float, ...], ...] | None = None
    doubts: tuple[str, ...] = ()  # the warnings of its training
    held_out: HeldOutScore | None = None
    instances: Instances | None = None
    # The least and the greatest voxel size in training, where those differ.
    voxel_size_range: tuple[tuple[float, ...], ...] | None = None
    # The training images' voxels for each of the classifier's, if it saw them resampled.
    downsampling: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        whole_number("the number of channels", self.n_channels)
        for channel in self.channels:
            whole_number("a channel", channel, minimum=0, maximum=self.n_channels - 1)
        for value in (*self.classes, self.background):
            whole_number("a class", value, minimum=0, maximum=MAX_CLASS_VALUE)
        if len(self.classes) < 2 or list(self.classes) != sorted({*self.classes, self.background}):
            raise InputError("the classes must be two or more, ascending, with the background")
        if not 0 < self.threshold <= 1:
            raise InputError(f"the threshold is {self.threshold}, but must be above 0 and up to 1")
        for size in (self.voxel_size, *(self.voxel_size_range or ())):
            if size is not None and not (
                len(size) == len(self.axes) and all(0 < v < math.inf for v in size)
            ):
                raise InputError(f"the voxel size {size} does not fit the axes {self.axes}")
        if (steps := self.downsampling) is not None and not (
            len(steps) == len(self.axes) and all(0.2 < step <= MAX_REACH for step in steps)
        ):
            raise InputError(f"the downsampling {steps} does not fit the axes {self.axes}")
        parts = (len(self.features.banks), self.classifier.n_inputs, self.classifier.n_outputs)
        if parts != (len(self.channels), len(self.features), len(self.output_classes)):
            raise InputError("the channels, banks, classifier and classes do not fit one another")
        if isinstance(self.classifier, NetworkClassifier):
            self.classifier.check(self.features)
        self._check_descriptions()

    def _check_descriptions(self) -> None:
        names = [*(self.class_names or {}).values(), *(self.channel_names or ()), *self.doubts]
        if not all(isinstance(name, str) for name in names):
            raise InputError("the names of classes and channels must be text")
        if not set(self.class_names or ()) <= set(self.classes):
            raise InputError("a class is named that the model does not have")
        if self.channel_names is not None and len(self.channel_names) != self.n_channels:
            raise InputError("there must be one name for each channel")
        if self.profiles is not None and len(self.profiles.channels) != len(self.channels):
            raise InputError("there must be intensity profiles for each channel")
        if self.intensities is not None:
            values = np.array(self.intensities, float)
            fits = values.shape == (len(self.channels), len(INTENSITY_QUANTILES))
            if not (fits and np.isfinite(values).all() and (np.diff(values) >= 0).all()):
                raise InputError("the intensities must be ascending quantiles of each channel")

    def __repr__(self) -> str:
        return (
            f"<Model: {self.classifier.name} on {self.features.banks[0]!r}, axes {self.axes}, "
            f"channels {list(self.channels)}, classes {list(self.classes)}, "
            f"threshold {self.threshold:.3f}>"
        )

    def _repr_html_(self) -> str:
        picture = coloured_mosaic(first_filters(self.features.banks[0]))
        return card("Model", self.description(), picture)

    def description(self) -> dict[str, str]:
        """For people, in notebooks and reports."""

        def listed(values: Sequence[int], names: dict[int, str]) -> str:
            return ", ".join(f"{names[v]} ({v})" if v in names else str(v) for v in values)

        names, size = self.class_names or {}, self.voxel_size
        channels = listed(self.channels, dict(enumerate(self.channel_names or ())))
        optional = {
            "downsampled by": " × ".join(f"{v:.4g}" for v in self.downsampling or ()),
            "skips": "sure background" if self.least_threshold else "",
            "on held-out labels": str(self.held_out or ""),
        }
        return {
            "classes": listed(self.classes, names),
            "background": listed([self.background], names),
            "classifier": f"{self.classifier.name}, with the threshold {self.threshold:.3f}",
            "bank": repr(self.features.banks[0]).strip("<>"),
            "axes": self.axes,
            "channels": f"{channels}, of {self.n_channels}",
            "voxel size": " × ".join(f"{v:.4g}" for v in size) if size else "unknown",
        } | {name: text for name, text in optional.items() if text}

    @property
    def axes(self) -> str:
        return "zyx"[-len(self.features.halo) :]

    @property
    def expected(self) -> ExpectedInput:
        return ExpectedInput(self.axes, self.n_channels, self.channels, self.channel_names)

    @cached_property
    def halo(self) -> Shape:
        if isinstance(self.classifier, NetworkClassifier):
            return self.classifier.architecture(self.features).halo
        return self.features.halo

    @property
    def has_separation(self) -> bool:
        """Whether the network has learned what separates touching objects."""
        return SEPARATION in getattr(self.classifier, "extra_outputs", ())

    @property
    def least_threshold(self) -> float:
        """The lowest at which skipping background is safe, or 0 if nothing is skipped."""
        return 0.0 if getattr(self.classifier, "screen", None) is None else self.threshold / 2

    def without_skipping(self) -> Model:
        """This model, computing every scale even where the coarser ones are sure of background."""
        if not isinstance(self.classifier, NetworkClassifier):
            return self
        return replace(self, classifier=replace(self.classifier, screen=None))

    def one_slice_deep(self) -> Model:
        """A 2D model as a 3D one, which takes each slice of a stack alone, as it is."""
        classifier = self.classifier
        if isinstance(classifier, NetworkClassifier):
            classifier = classifier.one_slice_deep()
        features = self.features.one_slice_deep()
        return replace(
            self,
            features=features,
            classifier=classifier,
            voxel_size=None,
            voxel_size_range=None,
            downsampling=None,
        )

    @property
    def decision(self) -> Decision:
        return Decision(self.classes, self.background, self.threshold)

    @property
    def label_dtype(self) -> np.dtype:
        return self.decision.label_dtype

    @property
    def output_classes(self) -> tuple[int, ...]:
        return self.decision.output_classes

    def predict_proba(
        self,
        array: Any,
        *,
        axes: str | None = None,
        renormalise: bool | None = None,
        resample: bool = True,
        skip_background: bool = True,
    ) -> Any:
        """The probability of each of ``classes``: float32 ``(n_classes, *array.shape)``, less the
        channel axis. NumPy, lazy dask or xarray, as ``array`` is.

        ``axes`` names the array's axes from ``tczyx``. It is needed only where neither a
        DataArray's dims nor the shape tell where the channels are. A 2D model takes a stack
        slice by slice. ``renormalise`` is as for `segment`: by default, another gain or offset
        than in training is undone. For a dask array that is decided when the result is computed.
        ``resample`` too is as for `segment`: it fits a DataArray of another spacing. So is
        ``skip_background``.
        """
        if not check_bool("skip_background", skip_background):
            model = self.without_skipping()
            return model.predict_proba(array, axes=axes, renormalise=renormalise, resample=resample)
        if renormalise is not None:
            renormalise = check_bool("renormalise", renormalise)
        data = real_array(array)
        dims = tuple(array.dims) if is_xarray(array) else ()
        named = self.expected.name_axes(data.shape, axes, dims)
        if "c" not in named:
            data, dims, named = data[None], ("c", *dims), "c" + named
        sizes = dict(zip(named, data.shape, strict=True))
        self.expected.check_axes("zyx" if "z" in named else "yx", "The array")
        self.expected.check_channels(
            sizes["c"], channel_names_of(array, dims[named.index("c") :]), "The array"
        )
        kept = named.replace("c", "")
        ordered = "".join(axis for axis in "tzyx" if axis in named)
        data = data.transpose([named.index(axis) for axis in "c" + ordered])
        spatial = [dims[named.index(axis)] for axis in self.axes] if is_xarray(array) else []
        voxel_size = voxel_size_of(array, spatial) if check_bool("resample", resample) else None
        steps = resampling_steps(self, voxel_size, "The array")
        if resize := Resize.of(data.shape[-len(steps) :], steps) if steps else None:
            data = resize.interpolate(data, Region.whole(resize.shape))
        adaptation = adapt_to_array(self, data, len(ordered.removeprefix("t")), renormalise)
        if self.channels != tuple(range(self.n_channels)):
            data = data[list(self.channels)]
        margin = np.multiply(Padding(self.halo, ()).margin, may_be_padded(self))
        halo = tuple(np.add(self.halo, margin).tolist())
        stencil = Stencil("predict_proba", self._fill, halo, len(self.classes), is_located=True)
        result = stencil(data, adaptation)
        if resize:
            whole = Region.whole(resize.source_shape)
            result = np.minimum(resize.inverse().interpolate(result, whole), 1)
        result = result.transpose([0, *(ordered.index(axis) + 1 for axis in kept)])
        kept_dims = [dim for dim, axis in zip(dims, named, strict=False) if axis != "c"]
        return like(array, result, "class", self.classes, kept_dims)

    def save(self, path: StrPath) -> None:
        """Write the model to a file that ``sepdask.load`` reads."""
        self.to_archive().save(path)

    def check_image(self, spatial_axes: str, n_channels: int, name: str) -> None:
        """Refuse an image that the model cannot read, by its axes and its number of channels."""
        self.expected.check_axes(spatial_axes, name)
        self.expected.check_channels(n_channels, None, name)

    def adapted(self, adaptation: Adaptation) -> Model:
        """This model with the normalisation for one image, for `classify`."""
        features = replace(self.features, normalisation=adaptation.normalisation)
        return replace(self, features=features)

    def fingerprint(self) -> str:
        """Equal for two models exactly when their content and the numerics are."""
        if self.doubts:  # which change no result
            return replace(self, doubts=()).fingerprint()
        if isinstance(self.classifier, EstimatorClassifier):
            archive = self._archive_with(self.classifier.stand_in())
        else:
            archive = self.to_archive()
        return hashlib.sha256(archive.to_bytes() + b"%d" % NUMERICS_VERSION).hexdigest()

    def sweep(
        self,
        data: np.ndarray,
        region: Region,
        keep: np.ndarray | None,
        origin: Shape | None,
        negligible: float = 0,
    ) -> Iterator[tuple[Region, np.ndarray]]:
        """Yield tiles of ``region`` of ``data``, with the probabilities of ``output_classes``,
        and then a network's extra outputs.

        ``origin`` is the index in the image of the first voxel of ``data``, or None for 0. A
        network needs it, because the cells that it pools start at the image's origin.
        Probabilities below ``negligible`` may be given as 0.
        """
        classifier = self.classifier
        if isinstance(classifier, DenseClassifier):
            return classifier.sweep(self.features, data, region, keep, negligible)
        if not isinstance(classifier, NetworkClassifier):
            return classifier.sweep(self.features, data, region, keep)
        background = self.classes.index(self.background) if len(self.classes) > 2 else 0
        return classifier.sweep(self.features, data, region, keep, origin, negligible, background)

    def classify(
        self,
        data: np.ndarray,
        region: Region,
        *,
        probabilities: str,
        keep: np.ndarray | None = None,
        threshold: float | None = None,
        origin: Shape | None = None,
        separation: np.ndarray | None = None,
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """Probabilities of ``output_classes`` and labels for ``region`` of ``data`` (C, *spatial).

        ``probabilities`` is their dtype, or "none". Voxels outside ``keep`` get 0 in both.
        ``origin`` is as for `sweep`. ``separation``, of uint8 zeros, is filled with that output.
        """
        values = np.array(self.classes, self.label_dtype)
        background = self.classes.index(self.background)
        cut = np.float32(self.threshold if threshold is None else threshold)
        labels = buffers.zeros(region.shape, self.label_dtype)
        shape = (len(self.output_classes), *region.shape)
        stored = None if probabilities == "none" else buffers.zeros(shape, probabilities)
        negligible = min(float(cut), _STORED_AS_ZERO[probabilities])
        for tile, outputs in self.sweep(data, region, keep, origin, negligible):
            scores, extra = outputs[: shape[0]], outputs[shape[0] :]
            decided = np.empty(tile.shape, self.label_dtype)
            decide(scores.reshape(len(scores), -1), values, background, cut, decided.ravel())
            if probabilities == "uint8":
                rounded = np.empty(scores.shape, np.uint8)
                to_bytes(scores.ravel(), rounded.ravel())
                scores = rounded
            where = None if keep is None else keep[tile.slices]
            _put(decided, labels[tile.slices], where)
            if stored is not None:
                _put(scores, stored[:, *tile.slices], where)
            if separation is not None:
                to_probabilities(heights := extra[0].reshape(1, -1))
                to_bytes(heights[0], (rounded := np.empty(tile.shape, np.uint8)).ravel())
                _put(rounded, separation[tile.slices], where)
        return stored, labels

    def to_archive(self) -> Archive:
        return self._archive_with(self.classifier.to_archive())

    def _archive_with(self, classifier: Archive) -> Archive:
        meta: dict[str, Any] = {
            "n_channels": self.n_channels,
            "channels": self.channels,
            "classes": self.classes,
            "background": self.background,
            "threshold": self.threshold,
            "voxel_size": self.voxel_size,
        }
        descriptions = {
            "class_names": {str(c): n for c, n in (self.class_names or {}).items()},
            "channel_names": self.channel_names,
            "doubts": self.doubts,
            "downsampling": self.downsampling,
            "held_out": self.held_out and asdict(self.held_out),
            "instances": self.instances and asdict(self.instances),
            "intensities": self.intensities,
            "profiles": self.profiles and asdict(self.profiles),
            "voxel_size_range": self.voxel_size_range,
        }
        meta |= {key: value for key, value in descriptions.items() if value}
        parts = {"features": self.features.to_archive(), "classifier": classifier}
        return Archive.of_parts("model", meta, parts)

    def _fill(
        self,
        adaptation: Adaptation,
        data: np.ndarray,
        region: Region,
        out: np.ndarray,
        origin: Shape,
    ) -> None:
        background, model = self.classes.index(self.background), self.adapted(adaptation)
        is_padding = None
        if padding := adaptation.padding(self.halo):
            whole, box = data, region.grown(self.halo, data.shape[1:])
            data, is_padding = padding.read(lambda r: whole[:, *r.slices], box, whole.shape[1:])
            region, origin = region.relative_to(box), box.shifted(origin).start
        keep = None if is_padding is None else ~is_padding[region.slices]
        for tile, scores in model.sweep(data, region, keep, origin):
            if len(self.classes) > 2:
                out[:, *tile.slices] = scores[: len(out)]
            else:
                out[1 - background][tile.slices] = scores[0]
                np.subtract(np.float32(1), scores[0], out=out[background][tile.slices])
        if keep is not None:
            for index, probability in enumerate(out):
                np.copyto(probability, index == background, where=~keep)


def _put(values: np.ndarray, target: np.ndarray, where: np.ndarray | None) -> None:
    if where is None:
        copy_box(values, target)
    else:
        np.copyto(target, values, where=where)
