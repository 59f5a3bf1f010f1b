"""All that the widget does, without a window. What `segment` writes is the preview's oracle."""

import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tifffile

import sepdask as sd
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image
from sepdask.learn.network.design import Preset
from sepdask.viewer import session as sessions
from sepdask.viewer.learning import Learner
from sepdask.viewer.project import Project, recorded_image

VIEW = Region((6, 13, 21), (7, 120, 190))


@pytest.fixture
def painted(start, stroke, balls):
    session = start(balls[0])
    session.look_at(VIEW)
    session.wait()
    assert "Choose a class" in session.status
    stroke(session, 2, (6, 32, 20), (6, 32, 44))
    assert session.status == "Only “object” is painted. Now paint some “background”."
    stroke(session, 1, (6, 47, 5), (6, 47, 120))
    assert session.status.startswith("Up to date")
    return session


def labels_in(out):
    return sd.open_image(f"{out}/labels/segmentation").to_numpy()


def assert_preview_is_written(session, image, out, **options):
    """By the command's defaults, from the model's file."""
    preview, model = session.preview, session.project.folder / "model.sepdask"
    sd.segment(image, model, out, uncertainty=True, **options)
    assert preview.is_complete and len(np.unique(preview.labels)) == len(preview.model.classes)
    np.testing.assert_array_equal(preview.labels, labels_in(out)[preview.box.slices])
    doubt = sd.open_image(out).isel(c=-1).to_numpy()
    np.testing.assert_array_equal(preview.uncertainty, doubt[preview.box.slices])


def test_the_preview_is_right_and_is_what_segment_writes(painted, balls, tmp_path, monkeypatch):
    assert np.mean((painted.preview.labels == 2) == balls[1][VIEW.slices]) > 0.93
    monkeypatch.setattr(sessions, "_PIECE", 50)
    painted.look_at(Region((0, 32, 0), (12, 33, 192)))  # from the side
    painted.wait()
    assert painted.preview.box.shape == (12, 1, 192)
    assert_preview_is_written(painted, balls[0], tmp_path / "out.zarr")


def test_three_classes_in_a_time_series_of_two_channels(start, stroke, tmp_path):
    values = np.random.default_rng(0).normal(100, 5, (2, 2, 40, 60)).astype("f4")
    values[:, 0, :12], values[:, 1, 28:] = values[:, 0, :12] + 50, values[:, 1, 28:] - 50
    tifffile.imwrite(path := tmp_path / "a.tif", values, imagej=True, metadata={"axes": "TCYX"})
    session = start(path, voxel_size=(0.5, 0.5))
    session.strokes.rename({1: "bright", 2: "bg", 3: "dark"})
    session.look_at(Region((1, 0, 0), (2, 40, 60)))
    for value, frame, y in ((1, 0, 5), (2, 1, 20), (3, 1, 35)):
        stroke(session, value, (frame, y, 5), (frame, y, 55))
    assert session.model.background == 2
    assert session.preview.labels[0, [3, 19, 37], 30].tolist() == [1, 2, 3]
    assert_preview_is_written(session, path, tmp_path / "out.zarr", voxel_size=(0.5, 0.5))


def test_the_network_is_previewed_and_trained_further(
    painted, balls, stroke, tmp_path, monkeypatch
):
    monkeypatch.setattr(Preset, "steps", lambda *_: 20)
    monkeypatch.setattr("sepdask.viewer.learning.train", partial(sd.train, steps=14, replicas=1))
    quick, stages = painted.model, set()
    painted.notify = lambda: stages.add(painted.progress and painted.progress[0])
    painted.train_network()
    painted.wait()
    first = painted.model
    assert "Training" in stages and painted.uses_network
    stroke(painted, 1, (6, 64, 5), (6, 64, 100))
    assert painted.uses_network and painted.preview.model is painted.model is not first
    assert_preview_is_written(painted, balls[0], tmp_path / "out.zarr")
    painted.strokes.undo()
    painted.use_quick_model()
    painted.wait()
    assert painted.model.fingerprint() == quick.fingerprint()


def test_mirrored_features_are_those_of_the_mirrored_image():
    values = np.random.default_rng(0).normal(size=(2, 7, 9, 9)).astype("f4")
    learner = Learner(as_image(values, axes="czyx", voxel_size=(3, 1, 1)))

    def middle(data):
        box = Region((3, 4, 4), (4, 5, 5))
        return learner._features.at(np.ascontiguousarray(data), box, np.ones(box.shape, bool))

    flips = [values[:, ::z, ::y, ::x] for z in (1, -1) for y in (1, -1) for x in (1, -1)]
    expected = [*map(middle, flips), *(middle(flip.swapaxes(2, 3)) for flip in flips)]
    np.testing.assert_allclose(list(learner._mirrored(middle(values))), expected, atol=1e-5)


def test_a_wide_view_is_predicted_around_the_last_stroke(painted, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_PREVIEW", 40)
    painted.look_at(Region((5, 0, 0), (6, 128, 192)), focus=(5, 60, 190))
    painted.wait()
    preview = painted.preview
    assert preview.box == Region((5, 40, 152), (6, 80, 192)) and "zoom in" in painted.status
    whole = np.zeros((12, 128, 192), "u1")
    whole[preview.box.slices] = preview.labels
    drawn = preview.draw("labels", np.array([1, 3, 7]), Region((4, 15, 2), (7, 40, 28)))
    np.testing.assert_array_equal(drawn, whole[:, ::3, ::7][4:7, 15:40, 2:28])


def test_a_stopped_run_resumes_with_its_own_model(
    painted, start, stroke, balls, tmp_path, monkeypatch
):
    layout = {"chunk": (12, 32, 32), "shard": (12, 32, 32), "block": (12, 32, 32)}
    reports = []
    monkeypatch.setattr(
        sessions, "segment", lambda *a, **k: reports.append(sd.segment(*a, **k, **layout))
    )
    shown, out = painted.preview, str(tmp_path / "out.zarr")

    def stop_after_a_block():
        if painted.progress and painted.progress[1]:
            painted.notify = lambda: None
            painted.stop()

    painted.notify = stop_after_a_block
    painted.run(out)
    painted.wait()
    assert painted.status.startswith("Stopped") and not reports
    stroke(painted, 2, (6, 64, 5), (6, 64, 100))
    painted.run(out)
    painted.wait()
    assert painted.conflict == out and not np.array_equal(painted.preview.labels, shown.labels)
    painted.close()

    again = start(balls[0])
    assert again.model.fingerprint() == painted.model.fingerprint()
    again.resume()
    again.wait()
    assert again.result == out and reports[0].blocks_skipped and not again.project.unfinished
    np.testing.assert_array_equal(labels_in(out)[VIEW.slices], shown.labels)
    again.run(out, overwrite=True)
    again.wait()
    np.testing.assert_array_equal(labels_in(out)[VIEW.slices], painted.preview.labels)


def test_errors_are_shown_until_the_next_stroke(painted, stroke, tmp_path):
    painted.run(str(tmp_path / "out.tif"))
    painted.wait()
    assert ".ome.zarr" in painted.error and painted.status == painted.error and not painted.job
    stroke(painted, 0, (6, 32, 19), (6, 32, 45))
    assert painted.status.startswith("Only “background”") and painted.preview is None


def test_the_job_file_writes_the_preview(painted, run, tmp_path):
    out = tmp_path / 'out {1} #"ä".zarr'.replace('"', "'" if os.name == "nt" else '"')
    job = painted.project.write_job(tmp_path / "my job.toml", painted.model, str(out))
    assert run("run", job)[0] == 0
    np.testing.assert_array_equal(labels_in(out)[VIEW.slices], painted.preview.labels)


def test_a_project_moves_with_its_image_and_refuses_misuse(tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", np.zeros((4, 5, 6), "u1"))
    image, folder = str(tmp_path / "a.npy"), tmp_path / "a.project"
    project = Project(folder, image, {"axes": "zyx", "level": None})
    with pytest.raises(sd.InputError, match="another window"):
        Project(folder, image, {"axes": "zyx"})
    project.close()
    with pytest.raises(sd.InputError, match=r"strokes on .*a\.npy"):
        Project(folder, str(tmp_path / "b.npy"), {"axes": "zyx"})
    with pytest.raises(sd.InputError, match="not a project"):
        Project(tmp_path, image, {"axes": "zyx"})
    with pytest.raises(sd.InputError, match="image of shape"):
        Project(folder, image, {"axes": "cyx"})
    moved = shutil.copytree(folder, tmp_path / "moved/a.project")
    assert recorded_image(moved) == (str(tmp_path / "moved/a.npy"), {"axes": "zyx"})


def test_a_project_of_version_1_opens(start, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/project_v1", tmp_path, dirs_exist_ok=True)
    image, reading = recorded_image(tmp_path / "a.project")
    session = start(image, **reading)
    assert session.strokes.names == {1: "background", 2: "cell"}
    whole = session.strokes.draw(np.ones(2, int), Region.whole((8, 8)))
    assert np.argwhere(whole).tolist() == [[1, 2], [6, 5]] and whole[6, 5] == 2
