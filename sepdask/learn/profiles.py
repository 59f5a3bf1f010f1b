"""Measures the intensities of the training images, for a model to record."""

from typing import NamedTuple

import numpy as np

from sepdask.geometry import Region
from sepdask.io.image.views import cropped
from sepdask.learn.adaptation import intensity_boxes
from sepdask.learn.sampling.readers import BlockReader
from sepdask.learn.sampling.sampler import Sampler
from sepdask.models.intensity.profiles import IntensitySample, Profile, TrainingProfiles

_MAX_VIEWS, _MAX_LABELLED_BLOCKS = 256, 8


class _View(NamedTuple):
    """A training image as a model may be given it: whole or a ``region``, and masked or not."""

    example: int
    is_masked: bool
    region: Region | None = None


def training_profiles(sampler: Sampler) -> TrainingProfiles:
    """Each image is sampled as `segment` will sample it, so that it always matches itself."""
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
    views = [
        _View(index, is_masked)
        for index, example in enumerate(labelling.examples)
        for is_masked in sorted({False, example.mask is not None})
    ]
    views = [views[i] for i in sorted(rng.permutation(len(views))[:_MAX_VIEWS])]
    # A sample of a large image may miss the part that was labelled.
    blocks = [place for place in sampler.chances if len(labelling.grid(place.example)) > 8]
    chosen = (blocks[i] for i in rng.permutation(len(blocks))[:_MAX_LABELLED_BLOCKS])
    return views + [_View(place.example, False, labelling.region(place)) for place in chosen]


def _measure(
    view: _View, reader: BlockReader, polarities: tuple[int, ...], may_pad: bool
) -> list[Profile | None]:
    example = reader.labelling.examples[view.example]
    mask = example.mask if view.is_masked else None
    boxes = intensity_boxes(cropped(example.image, view.region), mask, reader.channels)
    samples = IntensitySample.of(boxes, len(reader.channels), may_pad=may_pad).channels
    pairs = zip(samples, polarities, strict=True)
    return [sample.profile(polarity) if len(sample) else None for sample, polarity in pairs]
