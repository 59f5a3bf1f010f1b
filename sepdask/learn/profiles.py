"""Measures the intensities of the training images, for a model to record."""

from typing import NamedTuple

import numpy as np

from sepdask.io.image.views import cropped
from sepdask.learn.adaptation import intensity_boxes
from sepdask.learn.sampling.labels import LabelBlock
from sepdask.learn.sampling.readers import BlockReader
from sepdask.learn.sampling.sampler import Sampler
from sepdask.models.intensity.profiles import IntensitySample, Profile, TrainingProfiles

_MAX_VIEWS, _MAX_LABELLED_BLOCKS = 256, 8


class _View(NamedTuple):
    """A training image, masked or not, and whole or only ``around`` the labels of a block."""

    example: int
    is_masked: bool
    around: LabelBlock | None = None


def training_profiles(sampler: Sampler) -> TrainingProfiles:
    """Each image is sampled as `segment` will sample it, so that it matches itself."""
    polarities, may_pad = sampler.polarities(), not sampler.zeros_are_real
    found = sampler.map(
        "Sampling intensities",
        _measure,
        sampler.reader,
        polarities,
        may_pad,
        places=_views(sampler),
    )
    channels = tuple(tuple(filter(None, own)) for own in zip(*found, strict=True))
    return TrainingProfiles(channels, polarities, sampler.zeros_are_real)


def _views(sampler: Sampler) -> list[_View]:
    labelling, rng = sampler.reader.labelling, np.random.default_rng(0)
    blocks: dict[int, list[LabelBlock]] = {}
    for place in sampler.chances:
        blocks.setdefault(place.example, []).append(place)
    views = []
    for index, own in blocks.items():
        is_masked = sorted({False, labelling.examples[index].mask is not None})
        size = len(labelling.grid(index))
        # A large image is read only around sparse labels, and a sample of it may miss dense ones.
        if labelling.is_dense or size == 1:
            views += [_View(index, masked) for masked in is_masked]
        if size > (_MAX_LABELLED_BLOCKS if labelling.is_dense else 1):
            chosen = (own[i] for i in rng.permutation(len(own))[:_MAX_LABELLED_BLOCKS])
            views += [_View(index, masked, place) for place in chosen for masked in is_masked]
    return [views[i] for i in sorted(rng.permutation(len(views))[:_MAX_VIEWS])]


def _measure(
    view: _View, reader: BlockReader, polarities: tuple[int, ...], may_pad: bool
) -> list[Profile | None]:
    example = reader.labelling.examples[view.example]
    region = None
    if place := view.around:
        box, _ = reader.surroundings(place, reader.targets(place))
        region = box.shifted(reader.labelling.region(place).start)
    mask = cropped(example.mask, region) if example.mask and view.is_masked else None
    boxes = intensity_boxes(cropped(example.image, region), mask, reader.channels)
    samples = IntensitySample.of(boxes, len(reader.channels), may_pad=may_pad).channels
    pairs = zip(samples, polarities, strict=True)
    return [sample.profile(polarity) if len(sample) else None for sample, polarity in pairs]
