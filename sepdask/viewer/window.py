"""napari's window, as `sepdask view` opens it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import napari
import numpy as np
from napari.layers import Layer

from sepdask.viewer.arrays import is_costly
from sepdask.viewer.reader import LayerData, placed


def open_window(layers: Sequence[LayerData], project: str | None = None) -> tuple[Any, Any]:
    """Return a viewer of the layers, and its widget. With a ``project``, painting has begun."""
    from sepdask.viewer.widget import PaintWidget

    viewer = napari.Viewer(title="sepdask")
    add_layers(viewer, layers)
    widget = PaintWidget(viewer)
    viewer.window.add_dock_widget(widget, name="Paint and segment (sepdask)", area="right")
    if project is not None:
        widget.folder.setText(project)
        widget.folder.setModified(True)
        widget.start.click()
    return viewer, widget


def add_layers(viewer: Any, layers: Sequence[LayerData]) -> list[Layer]:
    """Add layers. A huge image without a pyramid is first shown close up, where it is not blank."""
    added = [Layer.create(*data) for data in layers]
    shown = added[0].metadata.get("sepdask", {}).get("layer") if added else None
    stand_in = None
    if shown is not None and shown.sample is not None and is_costly(shown.levels[-1]):
        # napari zooms out to all of its first layer, and reads that at once.
        place = shown.placement
        middle = np.add(shown.sample.start, shown.sample.stop) // 2
        middle = np.pad(middle, (len(place.axes) - len(middle), 0))
        stand_in = viewer.add_points([middle], **placed(place))
        viewer.scene.camera.center = place.world(middle)[-2:]
        viewer.scene.camera.zoom = 1 / min(place.scale[-2:])
    for layer in added:
        viewer.add_layer(layer)
    if stand_in is not None:
        viewer.layers.remove(stand_in)
        viewer.dims.set_point(range(-len(middle), 0), place.world(middle))
    return added
