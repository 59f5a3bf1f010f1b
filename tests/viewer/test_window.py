"""Real napari, worked with the X server's pointer, and checked by the pixels that it draws."""

import numpy as np
import pytest
import tifffile
import zarr

import sepdask as sd
from benchmarks.viewer.stores import sparse_store, specimen

# Other projects' warnings are not ours to mend.
pytestmark = pytest.mark.filterwarnings("ignore", "error::sepdask.SepdaskWarning")

SHAPE, CORNER = (12, 2304, 2240), np.array([0, 2048, 1984])
Z, AT = 6, CORNER[1:]


@pytest.fixture
def desktop(on_desktop, tmp_path, monkeypatch):
    from benchmarks.viewer.desktop import Desktop

    monkeypatch.chdir(tmp_path)
    errors, opened = [], []
    monkeypatch.setattr("sys.excepthook", lambda _, error, __: errors.append(error))

    def desktop(*sources):
        if opened:
            opened.pop().close()
        opened.append(Desktop(*sources))
        return opened[0]

    yield desktop
    opened.pop().close()
    assert not errors


def green_at(window, *voxels):
    picture = window.canvas().astype(int)
    colours = [picture[*window.pixel(voxel)] for voxel in voxels]
    return [bool(green > max(red, blue) + 50) for red, green, blue in colours]


def test_paint_see_correct_save_reopen_and_run(desktop, tmp_path, monkeypatch):
    image, truth = specimen((12, 256, 256))
    image[:, 186:199, 58:71] += 200  # a bright square, which is not wanted
    window = desktop(sparse_store(tmp_path / "far.ome.zarr", SHAPE, CORNER, image, levels=4))
    window.click(window.widget.start)
    painting, project = window.painting, tmp_path / "far.project"
    assert "Choose a class" in painting.status.text() and not painting.run.isEnabled()

    window.look((Z, *AT + 128), zoom=2)
    window.type(painting.names[2], "ball")
    window.paint(2, AT + np.array([(96, 86), (96, 106)]), AT + np.array([(90, 160)]))
    window.until_said("Only “ball” is painted")
    window.paint(1, AT + np.array([(112, 20), (112, 200)]), AT + np.array([(20, 114), (120, 114)]))
    window.settle()
    strokes = zarr.open_array(project / "strokes.ome.zarr/0", mode="r")
    painted = np.argwhere(strokes[:, AT[0] :, AT[1] :] == 2)
    assert {*painted[:, 0]} == {Z} and truth[*painted.T].all()
    assert (
        painted[:, 2].min() == pytest.approx(85, abs=1) and strokes[Z, *np.add(AT, (90, 160))] == 2
    )
    ball, gap, square = AT + np.array([(160, 160), (128, 128), (192, 64)])
    assert green_at(window, ball, gap, square) == [True, False, True]

    window.paint(1, outline := np.add(square, [(-3, -4), (-3, 4), (3, 4), (3, -4)]))
    window.settle()
    assert green_at(window, ball, square) == [True, False]
    before = strokes[Z, AT[0] :, AT[1] :]
    window.paint(0, outline[:2])
    assert strokes[Z, *outline[0]] == 0
    window.click(painting.undo)
    window.settle()
    np.testing.assert_array_equal(strokes[Z, AT[0] :, AT[1] :], before)

    for button, name in ((painting.save, "balls.sepdask"), (painting.job, "job.toml")):
        chosen = str(tmp_path / name), ""
        monkeypatch.setattr("qtpy.QtWidgets.QFileDialog.getSaveFileName", lambda *_, c=chosen: c)
        window.click(button)
        window.until_said(name)
    saved = sd.load(tmp_path / "balls.sepdask")
    assert saved.class_names == {1: "background", 2: "ball"}

    window = desktop(project)
    painting, view = window.painting, window.painting.canvas.view()
    assert view.size < 1000**2 and strokes[view.slices].any()
    window.look((Z, 1152, 1120), zoom=0.22)
    window.settle()
    assert window.session.model.fingerprint() == saved.fingerprint()
    assert window.viewer.layers[0].data_level > 0
    window.paint(1, [(1900, 1800), (1900, 2200)])
    window.paint(2, [AT + 224])
    window.settle()
    assert "zoom in" in painting.status.text()
    outside = np.argwhere(strokes[Z, : AT[0]])
    assert [*outside.min(axis=0), *outside.max(axis=0)] == pytest.approx(
        [1900, 1800, 1900, 2200], abs=5
    )
    assert green_at(window, ball, gap) == [True, False]

    window.type(painting.out, "result.tif")
    window.click(painting.run)
    window.until_said(".ome.zarr")
    window.type(painting.out, "result.ome.zarr")
    window.click(painting.run)
    window.until_said("Wrote result.ome.zarr")
    preview = window.session.preview
    written = sd.open_image(project / "result.ome.zarr/labels/segmentation")[preview.box.slices]
    np.testing.assert_array_equal(written, preview.labels)
    np.testing.assert_array_equal(painting.canvas.prediction.data[0][preview.box.slices], written)
    found, true = written.to_numpy()[0, -256:, -256:] == 2, truth[Z]
    assert found[32::64, 32::64].all() and (found & ~true).sum() < 0.1 * found.sum()
    assert not painting.canvas.prediction.visible and green_at(window, ball, gap) == [True, False]
    window.look((Z, *AT + 128), zoom=2)
    assert green_at(window, ball, gap, square) == [True, False, False]
    window.paint(2, [square])
    window.settle()
    assert painting.canvas.prediction.visible and not window.viewer.layers[-4].visible


def test_the_menus_the_readers_and_plain_napari_ome_zarr(desktop, balls, tmp_path):
    window = desktop()
    viewer = window.viewer
    assert "Open an image" in window.widget.status.text() and not window.widget.start.isEnabled()
    viewer.window.remove_dock_widget(window.widget)
    _, window.widget = viewer.window.add_plugin_dock_widget("sepdask")

    # napari's own reader knows nothing of the spacing, so ours takes over.
    options = {
        "imagej": True,
        "resolution": (2.5, 2),
        "metadata": {"axes": "ZYX", "spacing": 2, "unit": "um"},
    }
    tifffile.imwrite("a.tif", sd.open_image(balls[0]).to_numpy(), **options)
    viewer.open(tmp_path / "a.tif", plugin="napari")
    window.click(window.widget.start)
    assert [tuple(layer.scale) for layer in viewer.layers] == [pytest.approx((2, 0.5, 0.4))] * 4
    window.look((6, 64, 96), zoom=2)
    window.paint(2, [(32, 22), (32, 42)])
    window.paint(1, [(48, 5), (48, 150)])
    window.settle()
    model = window.session.model
    viewer.dims.ndisplay = 3
    window.until_said("show a slice")
    viewer.dims.ndisplay = 2
    viewer.window.remove_dock_widget(window.widget)
    assert window.painting is None and len(viewer.layers) == 1

    (results := tmp_path / "all/results").mkdir(parents=True)
    sd.segment(balls[0], model, part := results / "part.ome.zarr", region=":,64:,128:")
    sd.segment(balls[0], model, whole := results / "whole.ome.zarr")
    sd.label_objects(whole, objects := results / "objects.ome.zarr")
    viewer.layers.clear()
    viewer.open([balls[0], part], plugin="sepdask")
    window.look((6, 64, 96), zoom=2)
    assert green_at(window, (96, 160), (32, 32), (96, 96)) == [True, False, False]

    viewer.layers.clear()
    viewer.open(balls[0], plugin="napari-ome-zarr")
    window.look((6, 64, 96), zoom=2)
    alone = window.canvas()[*window.pixel((32, 32))]
    viewer.open(whole, plugin="napari-ome-zarr")
    assert window.canvas()[*window.pixel((32, 32))].tolist() == alone.tolist()
    viewer.layers[-1].visible = True
    assert green_at(window, (32, 32), (64, 64)) == [True, False]
    (layer,) = viewer.open(objects, plugin="napari-ome-zarr")
    assert type(layer).__name__ == "Labels"
