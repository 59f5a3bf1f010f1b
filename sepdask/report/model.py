"""What the report of a model holds."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
from distributed import Client
from scipy.ndimage import maximum_filter

from sepdask.errors import InputError
from sepdask.filters.banks import first_filters
from sepdask.filters.mosaic import MAX_SHOWN, coloured_mosaic
from sepdask.geometry import Region
from sepdask.learn import held_out as folds
from sepdask.learn.adaptation import ImageAdapter
from sepdask.learn.sampling.label_index import index_labels
from sepdask.learn.sampling.labels import LabelBlock, Labelling
from sepdask.models.intensity.adaptation import Adaptation
from sepdask.models.model import Model
from sepdask.report import panels
from sepdask.report.panels import Legend, Panel, Row

_OVERLAYS = 3


def model_content(model: Model, location: str | None) -> dict[str, Any]:
    """Return the parts of the page that need no labels."""
    bank = model.features.banks[0]
    headlines = {
        "classes": len(model.classes),
        "filters of " + "×".join(map(str, bank.size)): len(bank),
        "classifier": model.classifier.name,
        "threshold": f"{model.threshold:.3f}",
    }
    file = {"file": location} if location else {}
    return {
        "kind": "report of a model",
        "title": PurePath(location).name if location else "Model",
        "headlines": headlines,
        "doubts": model.doubts,
        "legend": _legend(model),
        "scores": None,
        "method": "They need labelled images (images= and labels=, or --image and --labels).",
        "overlays": [],
        "banks": _bank_panels(model),
        "provenance": file | model.description() | {"SHA-256": model.fingerprint()},
    }


@dataclass(frozen=True)
class Assessment:
    """Scores a model on labels, which it was trained on unless they are ``held_out``."""

    model: Model
    labelling: Labelling
    held_out: bool
    seed: int
    show: bool

    @cached_property
    def _adaptations(self) -> list[Adaptation]:
        """The model's adaptation to each image, as `segment` would make it."""
        examples = self.labelling.examples
        return [ImageAdapter(self.model, e.image, e.mask).adaptation for e in examples]

    def added_to(self, content: dict[str, Any], client: Client) -> dict[str, Any]:
        model, labelling = self.model, self.labelling
        label_index = index_labels(client, labelling, show=self.show)
        if strange := sorted(set(label_index.classes) - set(model.classes)):
            raise InputError(
                f"The labels hold the classes {strange}, but the model has {list(model.classes)}. "
                "Give labels that are numbered as in training, and the same zero= (--zero)."
            )
        profiles = folds.take_profiles(client, labelling, label_index, model.classes, self.seed)
        parts, method = self._scores(client, profiles)
        if parts and len(profiles) < len(label_index.places):
            method += (
                f" Of {len(label_index.places):,} labelled blocks, {len(profiles):,} were drawn."
            )
        objects = [i for i, value in enumerate(model.classes) if value != model.background]
        scores = folds.Confusion(np.sum([p.counts for _, p in parts], axis=0)) if parts else None
        f1 = scores and scores.of_classes(objects).f1
        if not parts and model.held_out:
            f1 = model.held_out.f1
        headline = {} if f1 is None else {"F1 on held-out labels": f"{f1:.3f}"}
        inputs = {
            f"image {number}": f"{example.image.name}, labelled by "
            + ", ".join(dict.fromkeys(each.name for each in example.labels))
            for number, example in enumerate(labelling.examples, start=1)
        }
        return content | {
            "headlines": headline | content["headlines"],
            "scores": scores,
            "folds": [(name, part.of_classes(objects)) for name, part in parts if name],
            "method": method,
            "held_out": self.held_out,
            "sparse": labelling.zero == "unlabelled",
            "overlays": [self._overlay(*plane) for plane in self._best_planes(profiles)],
            "provenance": content["provenance"] | inputs,
        }

    def _scores(
        self, client: Client, profiles: folds.Profiles
    ) -> tuple[list[tuple[str, folds.Confusion]], str]:
        """Return the named scores, and how they were obtained or why there are none."""
        model, labelling = self.model, self.labelling
        if self.held_out:
            method = "The model itself, on labels that were declared not to have been trained on."
            return [
                ("", folds.score(client, labelling, list(profiles), model, self._adaptations))
            ], method
        remedy = "labels that it was not trained on, and say so (held_out=True, --held-out)."
        if model.held_out:
            found = f"On labels that were held out during training it had {model.held_out}."
            return [], f"{found} For more scores, give {remedy}"
        if model.classifier.name not in folds.REFITTED:
            return [], f"A {model.classifier.name} classifier is not refitted here. Give {remedy}"
        gap, slabs = folds.gap_for(model), folds.choose_slabs(labelling, profiles, model)
        if not slabs:
            return [], (
                "The labels of some class lie too close together to hold a part out, with "
                f"{gap} voxels between that and the rest. Label it in more places, or give {remedy}"
            )
        axis = model.axes[slabs[0].axis]
        spans = ({f"{a}:{b}" for a, b in slab.spans.values()} for slab in slabs)
        names = [f"{axis} {', '.join(sorted(each))}" for each in spans]
        parts = folds.refit_and_score(
            client,
            labelling,
            profiles,
            model,
            slabs,
            self._adaptations,
            seed=self.seed,
            show=self.show,
        )
        return list(zip(names, parts, strict=True)), (
            f"The labels were cut into {len(slabs)} slabs along {axis}. Each was scored by a "
            f"classifier and a threshold fitted afresh, with the model's filters, to the labels "
            f"more than {gap} voxels away from it. So these scores are for a model like this one "
            "with fewer labels, on other parts of the same images."
        )

    def _best_planes(self, profiles: folds.Profiles) -> list[tuple[LabelBlock, int | None]]:
        """Choose the blocks and planes to show, favouring rare classes and varying the image."""
        weights = 1 / np.maximum(sum(along[0].sum(axis=1) for along in profiles.values()), 1)
        is_flat = self.model.axes == "yx"
        worth = {
            (place, None if is_flat else z): value
            for place, along in profiles.items()
            for z, value in enumerate(
                [np.sum(weights @ along[0])] if is_flat else weights @ along[0]
            )
            if value
        }
        chosen: list[tuple[LabelBlock, int | None]] = []
        while worth and len(chosen) < _OVERLAYS:
            chosen.append(best := max(worth, key=worth.__getitem__))
            del worth[best]
            for place, z in worth:
                if place.example == best[0].example:
                    is_near = place == best[0] and abs((z or 0) - (best[1] or 0)) < 8
                    worth[place, z] *= 0.01 if is_near else 0.3
        return chosen

    def _overlay(self, place: LabelBlock, z: int | None) -> Row:
        model, legend = self.model, _legend(self.model)
        image, block = self.labelling.examples[place.example].image, self.labelling.region(place)
        values, counts = self.labelling.read(place)
        if z is not None:
            values, counts = values[z], counts[z]
        objects = counts & (values != model.background)
        spots = np.argwhere(objects if objects.any() else counts)
        middle = spots[np.abs(spots - np.median(spots, axis=0)).sum(axis=1).argmin()].tolist()
        centre = np.add(block.start, middle if z is None else [z, *middle]).tolist()
        plane = panels.plane_around(centre, Region.whole(image.spatial_shape))
        painted = self.labelling.read_region(place.example, place.frame, plane)
        values, counts = (array.reshape(plane.shape[-2:]) for array in painted)
        outer = plane.grown(model.halo, image.spatial_shape)
        data = image.read(outer, channels=model.channels, frame=place.frame)
        reach = maximum_filter(~np.isfinite(data).all(axis=0), [2 * h + 1 for h in model.halo])
        inside = plane.relative_to(outer).slices
        keep = ~reach[inside]
        found = folds.predict(
            model, self._adaptations[place.example], self.labelling, place, plane, keep
        ).reshape(values.shape)
        planes = [channel[inside].reshape(values.shape) for channel in data[: panels.MAX_CHANNELS]]
        picture, name = panels.merged(planes, model.channels[: len(planes)])
        is_sparse = self.labelling.zero == "unlabelled"
        colours = legend.colours(legend.classes if is_sparse else legend.objects)
        labels = np.where(counts, values.astype(np.int64), -1)
        result = np.where(keep.reshape(values.shape), found.astype(np.int64), -1)
        pictures = {
            name: picture,
            "labels": panels.tinted(picture, labels, colours),
            "result": panels.tinted(picture, result, legend.colours(legend.objects)),
        }
        spacing = panels.spacing_of(image)[-2:]
        return Row(
            f"{PurePath(image.name).name}: {panels.place_of(image, plane, place.frame)}",
            [Panel.of(caption, pixels, spacing) for caption, pixels in pictures.items()],
        )


def _legend(model: Model) -> Legend:
    return Legend(model.classes, model.background, model.class_names or {})


def _bank_panels(model: Model) -> list[Panel]:
    """Return a picture of each distinct bank."""
    found: dict[bytes, Panel] = {}
    for bank in model.features.banks:
        filters = first_filters(bank)
        caption = f"{repr(bank).strip('<>')}. Red is positive and blue negative."
        if len(bank) > MAX_SHOWN:
            caption += f" The first {MAX_SHOWN} are shown."
        if bank.ndim == 3:
            caption += " Each is shown by the yx, zx and zy planes through its peak, downwards."
        if filters.tobytes() not in found and (pixels := coloured_mosaic(filters)) is not None:
            found[filters.tobytes()] = Panel.of(caption, pixels)
    return list(found.values())
