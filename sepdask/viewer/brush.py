"""The mouse as a brush. napari's own paints only on labels of one level, a whole plane at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from sepdask.geometry import Shape
from sepdask.viewer.canvas import Canvas
from sepdask.viewer.strokes import Strokes, swept

MAX_SIZE = 64


class Brush:
    """Paints ``value`` on the finest level, at any zoom. 0 erases, and None moves the view.

    ``finish`` is called at the end of each stroke, which was at ``last``.
    """

    def __init__(self, canvas: Canvas, strokes: Strokes, finish: Callable[[], None]) -> None:
        self._canvas, self._layer = canvas, canvas.strokes
        self._strokes, self._finish = strokes, finish
        self.value: int | None = None
        self.size = 1
        self.last: Shape | None = None
        self._layer.help = "drag to paint, hold <Space> to move, <1> to <9> choose a class"
        self._layer.mouse_drag_callbacks.append(self._drag)
        self._layer.bind_key("Space", self._move_while_held, overwrite=True)

    def set(self, value: int | None, size: int) -> None:
        """``size`` is the brush's width, in the shortest side of a voxel on the screen."""
        self.value, self.size, axes = value, size, self._canvas.shown_axes()
        paints = value is not None and axes is not None
        self._layer.mouse_pan = not paints
        self._layer.cursor = "circle" if paints else "standard"
        if self._layer.brush_size != size:
            self._layer.brush_size = size  # which sizes the cursor
        if value is not None and self._layer.selected_label != value:
            self._layer.selected_label = value

    def _move_while_held(self, _: Any) -> Iterator[None]:
        value = self.value
        self.set(None, self.size)
        yield
        self.set(value, self.size)

    def _drag(self, _: Any, event: Any) -> Iterator[None]:
        layer, value, axes = self._layer, self.value, self._canvas.shown_axes()
        if value is None or axes is None or event.button != 1:
            return
        radii = np.zeros(layer.ndim)
        radii[axes] = self.size / 2 * min(layer.scale[axes]) / layer.scale[axes]
        layer.visible, here = True, None
        while event.type != "mouse_release":
            before, here = here, np.array(layer.world_to_data(event.position))
            self._strokes.paint(swept(here if before is None else before, here, radii), value)
            self.last = tuple(np.rint(here).astype(int).tolist())
            layer.refresh(extent=False, thumbnail=False)
            yield
        self._finish()
