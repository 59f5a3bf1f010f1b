import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import precision_recall_curve

from sepdask.errors import OutputExistsError
from sepdask.jobs.demo import job as demo
from sepdask.jobs.demo.phantom import vessel_phantom


def test_the_phantom_is_seeded_and_defeats_a_threshold():
    image, mask = vessel_phantom((48, 64, 80), seed=0)
    np.testing.assert_array_equal(image, vessel_phantom((48, 64, 80), seed=0)[0])
    assert (mask != vessel_phantom((48, 64, 80), seed=1)[1]).any()
    precision, recall, _ = precision_recall_curve(mask.ravel(), image.ravel())
    assert 0.1 < (2 * precision * recall / (precision + recall + 1e-12)).max() < 0.6


def test_a_rerun_replaces_only_its_own_files(tmp_path, monkeypatch):
    small = (32, 64, 64)
    settings = {"_TRAINING_SHAPE": small, "_TEST_SHAPE": small, "_STEPS": 80}
    for name, value in settings.items():
        monkeypatch.setattr(demo, name, value)
    (tmp_path / ".sepdask-demo").touch()
    (tmp_path / "synthetic-vessels.zarr").mkdir()
    (tmp_path / "synthetic-vessels.zarr/zarr.json").write_text("half written")
    (tmp_path / "notes.txt").write_text("mine")
    result = demo.run_demo(tmp_path, workers=2)
    assert result.scores.f1 > 0.65
    with Image.open(result.picture) as picture:
        assert picture.width > picture.height > 100
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_file_of_the_same_name_is_never_replaced(tmp_path):
    (tmp_path / "result.png").write_text("mine")
    with pytest.raises(OutputExistsError, match="not from an earlier demo"):
        demo.run_demo(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
