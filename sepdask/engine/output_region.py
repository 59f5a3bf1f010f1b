"""A job that writes only a box of its image, but reads around it as the full run does."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sepdask.engine.job import Block
from sepdask.engine.planning.memory import MemoryModel
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image
from sepdask.io.image.views import cropped, parse_region


@dataclass(frozen=True)
class OutputRegion:
    """``box`` of an image of shape ``whole``. A full run is a preview of everything."""

    box: Region
    whole: Shape

    @classmethod
    def of(cls, image: Image, region: Any = None) -> OutputRegion:
        return cls(parse_region(image, region), image.spatial_shape)

    @classmethod
    def recorded_in(cls, output: Image) -> OutputRegion | None:
        """None unless ``output`` is the finest level of a preview."""
        found = (output.stored.provenance or {}).get("region")
        if not isinstance(found, Mapping):
            return None
        box = Region(tuple(found["start"]), tuple(found["stop"]))
        return cls(box, tuple(found["of"])) if box.shape == output.spatial_shape else None

    @property
    def record(self) -> dict[str, Any]:
        """For the fingerprint and the output's attributes. Nothing for a full run."""
        if self.box.shape == self.whole:
            return {}
        corners = {"start": list(self.box.start), "stop": list(self.box.stop)}
        return {"region": corners | {"of": list(self.whole)}}

    def in_image(self, block: Block) -> Block:
        """The output's ``block``, in the coordinates of the image."""
        shards = {number: shard.shifted(self.box.start) for number, shard in block.shards.items()}
        return Block(block.frame, shards)

    def share_of(self, work: MemoryModel) -> MemoryModel:
        """Its part of the ``work`` of a full run."""
        assert work.timing_sample is not None
        timing_sample = replace(
            work.timing_sample, image=cropped(work.timing_sample.image, self.box)
        )
        return replace(work, shape=self.box.shape, within=self.whole, timing_sample=timing_sample)
