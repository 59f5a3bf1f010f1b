"""The layers of a session in napari: its strokes, its prediction and its uncertainty."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from napari.layers import Image, Labels, Layer

from sepdask.geometry import Region
from sepdask.viewer import sources
from sepdask.viewer.arrays import drawn_pyramid
from sepdask.viewer.reader import for_napari, label_colours, placed
from sepdask.viewer.session import MAX_PREVIEW, Preview, Session
from sepdask.viewer.strokes import stroke_colour


class Canvas:
    """The layers cover the whole image, but hold nothing: they draw what is on the screen."""

    def __init__(self, viewer: Any, session: Session, image: sources.Layer) -> None:
        self._viewer, self._session, self._image = viewer, session, image
        self._preview: Preview | None = None
        self._results: list[Layer] = []
        self._model_at_result: object = None
        whole, options = session.project.image, {"multiscale": True, **placed(image.placement)}
        self.uncertainty = Image(
            drawn_pyramid(whole, partial(self._draw, "uncertainty")),
            name="uncertainty",
            rgb=False,
            colormap=f"#{sources.UNCERTAINTY_COLOUR}",
            contrast_limits=(48, 255),  # so that the faint doubt of a noisy background stays dark
            blending="additive",
            opacity=0.8,
            **options,
        )
        predicted = drawn_pyramid(whole, partial(self._draw, "labels"))
        self.prediction = Labels(predicted, name="prediction", opacity=0.5, **options)
        painted = drawn_pyramid(whole, session.strokes.draw)
        self.strokes = Labels(painted, name="strokes", opacity=0.9, **options)
        self.recolour()
        for layer in (self.uncertainty, self.prediction, self.strokes):
            viewer.add_layer(layer)
        if (voxel := session.strokes.latest()) is not None:
            self._go_to(image.placement.world(voxel))

    def _go_to(self, place: np.ndarray) -> None:
        """Show that slice, and in a large image that spot, which would be hard to find again."""
        self._viewer.dims.set_point(range(-len(place), 0), place)
        axes, camera = self.shown_axes(), self._viewer.scene.camera
        if axes and max(self._session.strokes.shape[axis] for axis in axes) > MAX_PREVIEW:
            camera.center, camera.zoom = place[axes], 1 / min(self.strokes.scale[axes])

    def recolour(self) -> None:
        """Follow the classes. The predicted background is left clear."""
        session = self._session
        colours = {v: sources.hexadecimal(stroke_colour(v)) for v in session.strokes.names}
        self.strokes.colormap = label_colours(colours)
        self._background = session.model.background if session.model else None
        self.prediction.colormap = label_colours(
            {value: colour for value, colour in colours.items() if value != self._background}
        )

    def show_preview(self) -> None:
        if (preview := self._session.preview) is not self._preview:
            self._preview = preview
            if preview and preview.model.background != self._background:
                self.recolour()
            if preview and self._model_at_result not in (None, preview.model):
                self._hide_result()
            for layer in (self.uncertainty, self.prediction):
                layer.refresh(extent=False)

    def show_result(self, out: str) -> None:
        """Show a finished output, in place of the last one and of the preview."""
        self._remove(self._results)
        found = sources.open_layers(out, {}, self._image)
        self._results = [Layer.create(*for_napari(layer)) for layer in found]
        for layer in self._results:
            self._viewer.layers.insert(self._viewer.layers.index(self.uncertainty), layer)
        self.prediction.visible = self.uncertainty.visible = False
        self._model_at_result = self._session.model

    def _hide_result(self) -> None:
        """Show the preview again, as a new model has made the result old."""
        self._model_at_result = None
        for layer in self._results:
            layer.visible = False
        self.prediction.visible = self.uncertainty.visible = True

    def close(self) -> None:
        self._remove([self.uncertainty, self.prediction, self.strokes])

    def holds(self, layer: Layer) -> bool:
        return layer in (self.uncertainty, self.prediction, self.strokes)

    def shown_axes(self) -> list[int] | None:
        """The strokes' two axes that lie across the screen, unless this is no slice of space."""
        dims, letters = self._viewer.dims, self._image.placement.axes
        axes = [axis - (dims.ndim - len(letters)) for axis in dims.displayed]
        is_slice = len(axes) == 2 and min(axes) >= 0 and "t" not in (letters[a] for a in axes)
        return axes if is_slice else None

    def view(self) -> Region | None:
        """The voxels that are on the screen."""
        if self.shown_axes() is None:
            return None
        viewer, corners = self._viewer, ((0, 0), self._viewer.canvas.size)
        ends = np.rint([self.strokes.world_to_data(viewer.canvas_to_world(c)) for c in corners])
        start = np.maximum(ends.min(axis=0), 0).astype(int)
        stop = np.minimum(ends.max(axis=0) + 1, self._session.strokes.shape).astype(int)
        return Region(tuple(start.tolist()), tuple(stop.tolist())) if all(start < stop) else None

    def _draw(self, name: str, steps: np.ndarray, box: Region) -> np.ndarray:
        preview = self._preview
        return preview.draw(name, steps, box) if preview else np.zeros(box.shape, np.uint8)

    def _remove(self, layers: list[Layer]) -> None:
        for layer in layers:
            if layer in self._viewer.layers:
                self._viewer.layers.remove(layer)
