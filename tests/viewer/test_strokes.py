import errno
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import yaozarrs
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import sepdask as sd
from sepdask.io.image.opening import as_image
from sepdask.viewer.arrays import drawn_pyramid
from sepdask.viewer.strokes import Strokes, swept

SHAPE = (3, 300, 520)
IMAGE = as_image(np.zeros(SHAPE, "u1"), axes="zyx")
PLACES = st.tuples(st.integers(0, 2), st.integers(-9, 310), st.integers(-9, 530))


@settings(max_examples=12)
@given(st.lists(st.none() | st.tuples(PLACES, PLACES, st.integers(0, 3)), min_size=2, max_size=6))
def test_each_stroke_and_undo_is_on_the_disk_at_once(tmp_path_factory, moves):
    path = tmp_path_factory.mktemp("strokes") / "a.ome.zarr"
    strokes, history = Strokes(path, IMAGE), [np.zeros(SHAPE, "u1")]
    for move in moves:
        if move is None:
            strokes.undo()
            history = history[:-1] or history
        else:
            points = swept(np.array(move[0]), np.array(move[1]), (0, 2, 2))
            strokes.paint(points, move[2])
            strokes.commit()
            history.append(history[-1].copy())
            history[-1][*points[((points >= 0) & (points < SHAPE)).all(axis=1)].T] = move[2]
            history = history[:-1] if np.array_equal(*history[-2:]) else history
        np.testing.assert_array_equal(zarr.open_array(path / "0"), history[-1])
    fine, half, _ = drawn_pyramid(IMAGE, Strokes(path, IMAGE).draw)
    np.testing.assert_array_equal(fine, history[-1])
    covered = history[-1].reshape(3, 150, 2, 260, 2).any(axis=(2, 4))
    np.testing.assert_array_equal(half[:, 20:, 100:] > 0, covered[:, 20:, 100:])


@given(PLACES, PLACES, st.floats(0.5, 12), st.floats(1, 3))
def test_a_stroke_covers_what_is_near_its_line_and_no_more(first, last, radius, stretch):
    radii, ends = np.array([radius, radius * stretch]), np.array([first[1:], last[1:]]) // 4
    found = np.zeros((200, 260), bool)
    found[*(swept(*ends, radii) + 50).T] = True
    grid = (np.moveaxis(np.indices(found.shape), 0, -1) - 50 - ends[0]) / radii
    way = (ends[1] - ends[0]) / radii
    along = np.clip(grid @ way / max(way @ way, 1e-9), 0, 1)
    distances = np.linalg.norm(grid - along[..., None] * way, axis=-1) * radius
    assert found[distances <= 0.95 * radius - 1].all() and not found[distances > radius + 1].any()
    assert found[*(ends + 50).T].all()


def test_other_programs_and_train_read_them(tmp_path, balls):
    path = tmp_path / "strokes.ome.zarr"
    strokes = Strokes(path, as_image(balls[0]))
    strokes.rename({1: "background", 2: 'Zelle "ä"'})
    for value, y in ((1, 2), (2, 32)):
        strokes.paint(swept(np.array([6, y, 24]), np.array([6, y, 40]), (0, 2, 2)), value)
    strokes.commit()
    yaozarrs.validate_zarr_store(str(path))
    store = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path.as_posix()}/0"}).result()
    assert store[6, [2, 32, 60], 30].read().result().tolist() == [1, 2, 0]
    bank = sd.gaussian_bank([1], (2, 0.5, 0.4), order=0)
    model = sd.train(balls[0], path, zero="unlabelled", bank=bank, classifier="logistic")
    assert model.class_names == strokes.names and model.background == 1


def test_a_stroke_that_a_full_disk_refused_is_saved_with_the_next(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    strokes = Strokes(tmp_path / "a.zarr", IMAGE)
    strokes.paint(np.array([[0, 1, 1]]), 1)
    with monkeypatch.context() as disk, pytest.raises(OSError, match="No space"):
        disk.setattr(Path, "write_bytes", full)
        strokes.commit()
    strokes.paint(np.array([[2, 299, 519]]), 2)
    strokes.commit()
    assert np.argwhere(zarr.open_array(tmp_path / "a.zarr/0")).tolist() == [
        [0, 1, 1],
        [2, 299, 519],
    ]


def test_damage_other_images_and_bad_names_are_refused(tmp_path):
    strokes = Strokes(path := tmp_path / "a.zarr", IMAGE)
    for names in ({1: "cell", 2: " Cell "}, {1: "cell", 2: " "}):
        with pytest.raises(sd.InputError, match="needs a name"):
            strokes.rename(names)
    with pytest.raises(sd.InputError, match=r"shape \(3, 300, 520\)"):
        Strokes(path, as_image(np.zeros((9, 9), "u1")))
    (path / "0/c.0.0.0.12ab.partial").write_bytes(b"left by a crash")
    assert not Strokes(path, IMAGE).saved
    (path / "0/c.0.0.0").write_bytes(b"damaged")
    with pytest.raises(sd.InputError, match=r"c\.0\.0\.0 are damaged"):
        Strokes(path, IMAGE)
