"""Works napari's window as a user does, through the X server's pointer. Run under xvfb-run."""

import subprocess
import time

import numpy as np
from qtpy.QtCore import QEventLoop, QPoint, QTimer
from qtpy.QtWidgets import QApplication, QOpenGLWidget

from sepdask.viewer.reader import layer_data, with_project
from sepdask.viewer.window import open_window


class Desktop:
    """A window as `sepdask view` opens it."""

    def __init__(self, *sources, size=(1280, 760)):
        sources = list(map(str, sources))
        layers = layer_data(sources, {}) if sources else []
        project = with_project(sources, {})[2] if sources else None
        self.viewer, self.widget = open_window(layers, project)
        self.viewer.window.set_geometry(0, 0, *size)
        self.window = self.widget.window()
        (self._canvas,) = self.window.findChildren(QOpenGLWidget)
        self.pause(0.3)

    @property
    def painting(self):
        return self.widget.painting

    @property
    def session(self):
        return self.widget.painting.session

    def pause(self, seconds=0.05):
        loop = QEventLoop()
        QTimer.singleShot(round(1000 * seconds), loop.quit)
        loop.exec()

    def until(self, condition, seconds=120):
        """Let the window run until ``condition()`` holds."""
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError((self.painting or self.widget).status.text())
            self.pause(0.01)

    def until_said(self, text):
        self.until(lambda: text in self.painting.status.text())

    def settle(self):
        """Wait for the prediction of what is now on the screen."""
        self.pause(0.25)
        self.until_said("Up to date")

    def click(self, widget):
        self.until(lambda: widget.isVisible() and widget.isEnabled(), 20)
        self.pause()
        place = widget.mapToGlobal(QPoint(12, widget.height() // 2))
        self._xdotool("mousemove", place.x(), place.y(), "click", 1)
        self.pause(0.15)

    def type(self, field, text):
        self.click(field)
        self._xdotool("windowfocus", "--sync", int(self.window.winId()))
        self._xdotool("key", "ctrl+a", "type", text)
        self._xdotool("key", "Return")
        self.until(lambda: field.text() == text)
        self.pause()

    def look(self, voxel, zoom):
        """Centre the view on a voxel of the image, at ``zoom`` pixels to a voxel along x."""
        image = self.viewer.layers[0]
        place = image.data_to_world(voxel)
        self.viewer.dims.set_point(range(len(place)), place)
        self.viewer.scene.camera.center = place[-2:]
        self.viewer.scene.camera.zoom = zoom / image.scale[-1]
        self.pause()

    def drag(self, *voxels):
        """Press the button over the first voxel (y, x), and let go of it over the last."""
        for number, voxel in enumerate(voxels):
            place = self._canvas.mapToGlobal(QPoint(*self.pixel(voxel)[::-1]))
            self._xdotool("mousemove", place.x(), place.y(), *["mousedown", 1] * (not number))
            self.pause()
        self.released = time.perf_counter()
        self._xdotool("mouseup", 1)
        self.pause(0.02)

    def paint(self, value, *strokes):
        self.click(self.painting.tools.button(value))
        for stroke in strokes:
            before = self.session.strokes.saved
            self.drag(*stroke)
            self.until(lambda before=before: self.session.strokes.saved is not before, 20)

    def pixel(self, voxel):
        """The row and column of the canvas at which a voxel (y, x) of the image is drawn."""
        image, camera = self.viewer.layers[0], self.viewer.scene.camera
        world = image.translate[-2:] + image.scale[-2:] * voxel
        middle = np.array([self._canvas.height(), self._canvas.width()]) / 2
        return np.rint((world - camera.center[-2:]) * camera.zoom + middle).astype(int).tolist()

    def repaint(self):
        """Draw twice, as napari picks a pyramid's level only while it draws."""
        for _ in range(2):
            self._canvas.repaint()
            QApplication.processEvents()

    def canvas(self):
        """The canvas as it is drawn now, in RGB."""
        self.pause(0.1)
        return self.viewer.screenshot(canvas_only=True, flash=False)[..., :3]

    def picture(self, path):
        """Save all that is on the screen in the window's place, dialogues included."""
        self.pause(0.2)
        size = self.window.width(), self.window.height()
        QApplication.primaryScreen().grabWindow(0, 0, 0, *size).save(str(path))

    def close(self):
        self.widget.end()
        self.viewer.close()

    def _xdotool(self, *words):
        subprocess.run(["xdotool", *map(str, words)], check=True)
