"""The dock widget: start or open a project, then paint, train and segment."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from qtpy import QtWidgets as widgets
from qtpy.QtCore import QEvent, Qt, QTimer, Signal

from sepdask.errors import InputError
from sepdask.io.readers.locations import list_images
from sepdask.jobs.train.destination import check_model_destination
from sepdask.jobs.train.spec import Train
from sepdask.models.limits import MAX_CLASSES
from sepdask.viewer.brush import MAX_SIZE, Brush
from sepdask.viewer.canvas import Canvas
from sepdask.viewer.project import Project, is_project, suggested_folder
from sepdask.viewer.reader import layer_data
from sepdask.viewer.session import TRAINING, Session, describe
from sepdask.viewer.sources import hexadecimal
from sepdask.viewer.strokes import stroke_colour
from sepdask.viewer.window import add_layers

_ERASE, _MOVE = 0, 1000  # beside the classes' values, among the ids of the tools
_SETTLING_MILLISECONDS = 120


class _Panel(widgets.QWidget):
    """Rows of controls, and a line of status that also shows the errors of what they call."""

    def __init__(self) -> None:
        super().__init__()
        self.rows = widgets.QVBoxLayout(self)
        self.rows.setContentsMargins(0, 0, 0, 0)
        self.status = widgets.QLabel(wordWrap=True, textFormat=Qt.TextFormat.PlainText)
        self.status.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.status.setAlignment(Qt.AlignmentFlag.AlignTop)
        self.status.setMinimumSize(1, 4 * self.fontMetrics().height())

    def say(self, text: str, *, is_error: bool = False) -> None:
        self.status.setText(text)
        if self.status.styleSheet() != (style := "color: #ff6b6b" * is_error):
            self.status.setStyleSheet(style)

    def fail(self, text: str) -> None:
        self.say(text, is_error=True)

    def guarded(self, action: Callable[[], object]) -> Callable[..., None]:
        def call(*_: object) -> None:
            try:
                action()
            except Exception as error:
                self.fail(describe(error))

        return call

    def button(self, text: str, tip: str, action: Callable[[], object]) -> Any:
        button = widgets.QPushButton(text, toolTip=tip)
        button.clicked.connect(self.guarded(action))
        return button

    def add(self, *items: Any, to: Any = None) -> None:
        """A row of widgets, in which a text is a label."""
        row = widgets.QHBoxLayout()
        for item in items:
            row.addWidget(widgets.QLabel(item) if isinstance(item, str) else item)
        (self.rows if to is None else to).addLayout(row)


class PaintWidget(_Panel):
    """Asks for an image and a project, and then holds that project's `Painting`."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        self.viewer = napari_viewer
        self.painting: Painting | None = None
        self.setMinimumWidth(300)
        self.rows.setContentsMargins(4, 4, 8, 4)
        self.folder = widgets.QLineEdit(toolTip="Strokes and the model are saved here as you paint")
        self.start = self.button("Start painting", "Make the project, or open it", self.begin)
        self._opening = widgets.QWidget()
        rows = widgets.QVBoxLayout(self._opening)
        self.add(self.status, to=rows)
        self.add("Project", self.folder, to=rows)
        self.add(self.start, to=rows)
        self.add(
            self.button("Open file…", "An image in one file", lambda: self._ask(folder=False)),
            self.button(
                "Open folder…", "OME-Zarr, slices or a project", lambda: self._ask(folder=True)
            ),
            to=rows,
        )
        self.rows.addWidget(self._opening)
        self.rows.addStretch()
        self.viewer.layers.selection.events.active.connect(self._suggest)
        self.viewer.layers.events.removed.connect(self._on_removed)
        self._suggest()

    def begin(self) -> None:
        """Open the project on the chosen image."""
        layer, folder = self._image(), self.folder.text().strip().strip('"')
        if not folder:
            raise InputError("Name a folder for the project.")
        if "sepdask" not in layer.metadata:  # another reader may have placed it otherwise
            path = layer.source.path
            data = layer_data([path], {})
            for other in [each for each in self.viewer.layers if each.source.path == path]:
                self.viewer.layers.remove(other)
            layer = add_layers(self.viewer, data)[0]
        origin = layer.metadata["sepdask"]
        project = Project(folder, origin["source"], origin["reading"])
        try:
            self.painting = Painting(self.viewer, project, origin["layer"], self.end)
        except BaseException:
            project.close()
            raise
        self._opening.hide()
        self.rows.insertWidget(0, self.painting)

    def end(self) -> None:
        """Close the project. All of it is saved already."""
        if painting := self.painting:
            self.painting = None
            painting.end()
            self._opening.show()
            self._suggest()

    def changeEvent(self, event: Any) -> None:
        if event.type() == QEvent.Type.ParentChange and self.parent() is None:  # its dock is closed
            self.end()
        super().changeEvent(event)

    def _image(self) -> Any:
        """The selected layer, or else the lowest, of those that came from a file."""
        layers = [*self.viewer.layers.selection, *self.viewer.layers]
        ours = [each for each in layers if "sepdask" in each.metadata]
        read = [each for each in layers if each.source.path and hasattr(each, "contrast_limits")]
        return next(iter(ours or read), None)

    def _suggest(self, *_: object) -> None:
        layer = self._image()
        self.start.setEnabled(layer is not None)
        self.folder.setEnabled(layer is not None)
        if layer is None:
            return self.say("Open an image from a file or a folder, or a project to go on with.")
        origin = layer.metadata.get("sepdask") or {"source": layer.source.path, "project": None}
        if not self.folder.isModified():
            self.folder.setText(str(origin["project"] or suggested_folder(origin["source"])))
        self.say(f"Paint on “{layer.name}”. Each stroke is saved at once, in the project's folder.")

    def _ask(self, *, folder: bool) -> None:
        dialog = widgets.QFileDialog
        path = dialog.getExistingDirectory(self) if folder else dialog.getOpenFileName(self)[0]
        if path and not is_project(path) and len(images := list_images(path)) > 1:
            title = "It holds several images"
            chosen, is_ok = widgets.QInputDialog.getItem(self, title, title, images, editable=False)
            path = chosen if is_ok else ""
        if path:
            self.folder.setModified(False)
            self.viewer.layers.selection.active = add_layers(self.viewer, layer_data([path], {}))[0]
            if is_project(path):
                self.begin()

    def _on_removed(self, event: Any) -> None:
        if self.painting and self.painting.canvas.holds(event.value):
            self.painting.session.close()
            QTimer.singleShot(0, self.end)  # napari may be in the midst of removing the others


class Painting(_Panel):
    """The controls of an open project."""

    _changed = Signal()

    def __init__(self, viewer: Any, project: Project, image: Any, end: Callable[[], None]) -> None:
        super().__init__()
        self.viewer, self.session = viewer, Session(project)
        self.canvas = Canvas(viewer, self.session, image)
        self.brush = Brush(self.canvas, project.strokes, self.guarded(self._end_stroke))
        self.names: dict[int, Any] = {}
        self._add_brush_controls()
        self._add_job_controls()
        self.add(self.button("Close project", str(project.folder), end))

        self._settling = QTimer(self, singleShot=True, interval=_SETTLING_MILLISECONDS)
        self._settling.timeout.connect(self._look)
        camera, dims = viewer.scene.camera.events, viewer.dims.events
        moves = (camera.center, camera.zoom, dims.point, dims.order, dims.ndisplay)
        self._links: list[Any] = [
            (event, self._on_move) for event in (*moves, viewer.canvas.events.size)
        ]
        # napari's own controls of the layer work this brush too.
        layer = self.canvas.strokes
        self._links += [
            (viewer.layers.selection.events.active, self._on_selection),
            (layer.events.brush_size, lambda _: self.width_box.setValue(layer.brush_size)),
            (layer.events.selected_label, lambda _: self.choose(layer.selected_label)),
        ]
        for event, callback in self._links:
            event.connect(callback)
        for value in range(1, 10):
            layer.bind_key(str(value), lambda _, v=value: self.choose(v), overwrite=True)
        layer.bind_key("Control-Z", self.guarded(self._undo), overwrite=True)
        self._changed.connect(self._show, Qt.ConnectionType.QueuedConnection)
        self.session.notify = self._changed.emit
        # Python waits for threads as it exits, so a job would go on without a window.
        widgets.QApplication.instance().aboutToQuit.connect(self.session.close)
        self.destroyed.connect(self.session.close)
        self.choose(max(self.names))
        self._look()

    def choose(self, tool: int) -> None:
        """Paint a class, erase, or move the view."""
        if button := self.tools.button(tool):
            if tool != _MOVE:  # first, as napari selects nothing on the way, which means Move
                self.viewer.layers.selection.active = self.canvas.strokes
                self.viewer.help = self.canvas.strokes.help
            button.setChecked(True)
            self._set_brush()

    def end(self) -> None:
        for event, callback in self._links:
            event.disconnect(callback)
        self._settling.stop()
        self.session.close()
        self.canvas.close()
        self.hide()
        self.deleteLater()

    def fail(self, text: str) -> None:
        self.session.error = text
        self._show()

    def _add_brush_controls(self) -> None:
        self.tools, self._classes = widgets.QButtonGroup(self), widgets.QVBoxLayout()
        self.tools.idClicked.connect(self.choose)
        self.rows.addLayout(self._classes)
        for value in self.session.strokes.names:
            self._add_class_row(value)
        self.new_class = self.button("Add class", "Another kind of object", self._add_class)
        self.undo = self.button("Undo", "Take back the last stroke (Ctrl+Z)", self._undo)
        erase = self._tool(_ERASE, "Erase", "Remove strokes")
        self.add(erase, self._tool(_MOVE, "Move", "Drag the view (or hold Space)"))
        self.add(self.new_class, self.undo)
        self.width_box = widgets.QSpinBox(minimum=1, maximum=MAX_SIZE, value=3, suffix=" voxels")
        self.width_box.valueChanged.connect(self._set_brush)
        self.add("Brush width", self.width_box)

    def _add_job_controls(self) -> None:
        session = self.session
        self.bar, self.stop = widgets.QProgressBar(), self.button("Stop", "", session.stop)
        self.add(self.status)
        self.add(self.bar, self.stop)
        for widget in (self.bar, self.stop):  # so that no other button slips under the pointer
            (policy := widget.sizePolicy()).setRetainSizeWhenHidden(True)
            widget.setSizePolicy(policy)
        tip = "Slower, and with many strokes more accurate. New strokes then train it further."
        self.network = self.button("Train network", tip, session.train_network)
        self.quick = self.button("Quick model", "Leave the network", session.use_quick_model)
        self.save = self.button("Save model…", "For sepdask segment", self._save_model)
        self.add(self.network, self.quick, self.save)
        self.out = widgets.QLineEdit("result.ome.zarr", toolTip="A path from the project, or a URL")
        self.add("Result", self.out)
        self.run = self.button("Segment all", "The whole image, on this machine", self._run)
        self.job = self.button("Write job file…", "For sepdask run, on a cluster", self._write_job)
        self.add(self.run, self.job)
        self.resume = self.button("Resume", "With the model that it began with", session.resume)
        self.add(self.resume)

    def _tool(self, number: int, text: str, tip: str) -> Any:
        button = widgets.QRadioButton(text, toolTip=tip)
        self.tools.addButton(button, number)
        return button

    def _add_class_row(self, value: int) -> None:
        self.names[value] = name = widgets.QLineEdit(self.session.strokes.names[value])
        name.editingFinished.connect(self.guarded(self._rename))
        button = self._tool(value, "██", f"Paint this class (key {value})")
        button.setStyleSheet(f"color: #{hexadecimal(stroke_colour(value))}")
        self.add(button, name, to=self._classes)

    def _add_class(self) -> None:
        strokes, value = self.session.strokes, max(self.names) + 1
        strokes.rename(strokes.names | {value: f"class {value}"})
        self._add_class_row(value)
        self.canvas.recolour()
        self.choose(value)
        self.session.learn()

    def _rename(self) -> None:
        names = {value: field.text().strip() for value, field in self.names.items()}
        if names != self.session.strokes.names:
            self.session.strokes.rename(names)
            self.session.learn()

    def _set_brush(self, *_: object) -> None:
        # Training reads the strokes from the disk, so they must hold still.
        paints = (tool := self.tools.checkedId()) != _MOVE and self.session.job != TRAINING
        self.brush.set(tool if paints else None, self.width_box.value())

    def _end_stroke(self) -> None:
        self.session.strokes.commit()
        self.session.learn()
        self._look()

    def _undo(self) -> None:
        if self.session.job != TRAINING:
            self.session.strokes.undo()
            self.canvas.strokes.refresh(extent=False)
            self._end_stroke()

    def _on_move(self, *_: object) -> None:
        self._settling.start()

    def _on_selection(self, event: Any) -> None:
        if event.value != self.canvas.strokes:
            self.choose(_MOVE)

    def _look(self) -> None:
        self.session.look_at(self.canvas.view(), self.brush.last)
        if self.brush.value is not None:
            self._set_brush()

    def _destination(self) -> str:
        if not (text := self.out.text().strip().strip('"')):
            raise InputError("Say where to write the result, such as result.ome.zarr.")
        return text if "://" in text else str(self.session.project.folder / Path(text).expanduser())

    def _run(self) -> None:
        self.session.run(self._destination())

    def _ask_where(self, title: str, name: str) -> str:
        suggested, suffix = self.session.project.folder.parent / name, Path(name).suffix
        path = widgets.QFileDialog.getSaveFileName(self, title, str(suggested), f"*{suffix}")[0]
        # The dialogue has asked before replacing a file, but only under the name that was typed.
        if path and not Path(path).suffix and Path(path := path + suffix).exists():
            raise InputError(f"{path} exists. Choose it by its whole name to replace it.")
        return path

    def _save_model(self) -> None:
        project, model = self.session.project, self.session.model
        if model and (path := self._ask_where("Save the model", f"{project.folder.stem}.sepdask")):
            check_model_destination(
                Train(project.source, project.strokes.path, out=path, overwrite=True)
            )
            model.save(path)
            self._tell(f"Saved {Path(path).name}.")

    def _write_job(self) -> None:
        project, model, out = self.session.project, self.session.model, self._destination()
        if model and (path := self._ask_where("Write a job file", f"{project.folder.stem}.toml")):
            name = project.write_job(path, model, out).name
            self._tell(f"Wrote {name}, and a model beside it. Give it to `sepdask run`.")

    def _tell(self, note: str) -> None:
        self.session.error, self.session.note = None, note
        self._show()

    def _show(self) -> None:
        session, is_idle = self.session, self.session.job is None
        self.canvas.show_preview()
        self.say(session.status, is_error=session.error is not None)
        stage, done, total = session.progress or ("", 0, 0)
        self.bar.setRange(0, total)
        self.bar.setValue(done)
        self.bar.setFormat(f"{stage}: %p%")
        for widget in (self.bar, self.stop):
            widget.setVisible(not is_idle)
        for button in (self.network, self.quick, self.save, self.run, self.job):
            button.setEnabled(is_idle and session.model is not None)
        self.quick.setVisible(session.uses_network)
        self.resume.setVisible(is_idle and session.project.unfinished is not None)
        self.new_class.setEnabled(is_idle and len(self.names) < MAX_CLASSES)
        if self._classes.isEnabled() != (can_paint := session.job != TRAINING):
            self._classes.setEnabled(can_paint)
            for widget in (*self.names.values(), *self.tools.buttons(), self.undo):
                widget.setEnabled(can_paint)
            self._set_brush()
        if is_idle and (out := session.result):
            session.result = None
            self.guarded(lambda: self.canvas.show_result(out))()
        if is_idle and (other := session.conflict):
            session.conflict = None
            self._offer_to_replace(other)

    def _offer_to_replace(self, out: str) -> None:
        text = f"{Path(out).name} holds a result of another model or image. Replace it?"
        box = widgets.QMessageBox(self, text=text, textFormat=Qt.TextFormat.PlainText)
        box.addButton(box.StandardButton.Cancel)
        replace = box.addButton("Replace", box.ButtonRole.DestructiveRole)
        replace.clicked.connect(lambda: self.session.run(out, overwrite=True))
        box.open()
