import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import sepdask as sd
from sepdask.models.loading import load_model

FIXTURES = Path(__file__).parents[1] / "fixtures/files_v1"
IMAGE = (np.arange(2 * 5 * 6 * 7).reshape(2, 5, 6, 7) * 37 % 101).astype(np.uint8)


def test_version_1_files_open_and_give_the_same_bits():
    model = sd.load(FIXTURES / "mlp.model")
    np.testing.assert_array_equal(model.predict_proba(IMAGE), np.load(FIXTURES / "expected.npy"))
    assert (model.classes, model.background, model.threshold) == ((1, 2, 5), 2, 0.25)
    assert model.voxel_size == (1.0, 0.33, 0.33)
    full, separable = sd.load(FIXTURES / "full.bank"), sd.load(FIXTURES / "separable.bank")
    assert full.filters.tolist() == [[[6, 8], [12, 16]]]
    assert (full.history, separable.error) == ((2.0, 1.0), 0.5)
    np.testing.assert_array_equal(separable.reconstruct().filters, full.filters)


def test_a_version_1_model_keeps_its_names_and_intensities():
    model = sd.load(FIXTURES / "named.model")
    assert model.class_names == {1: "núcleo", 2: "background"}
    assert model.channel_names == ("GFP", "DAPI")
    assert model.intensities == (
        (0.0, 1.0, 5.0, 25.0, 50.0, 75.0, 95.0, 99.0, 99.5),
        (1.0, 2.0, 6.0, 26.0, 51.0, 76.0, 96.0, 100.0, 100.5),
    )
    np.testing.assert_array_equal(model.predict_proba(IMAGE), np.load(FIXTURES / "expected.npy"))


def test_saving_again_gives_the_same_file(make_model, tmp_path):
    make_model().save(tmp_path / "first")
    sd.load(tmp_path / "first").save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]


def test_no_damage_to_a_file_changes_the_model_unnoticed(tmp_path):
    content, path = (FIXTURES / "mlp.model").read_bytes(), tmp_path / "model"
    fingerprint, refused = sd.load(FIXTURES / "mlp.model").fingerprint(), 0
    damaged = [content[:length] for length in range(0, len(content), 97)]
    for at in range(0, len(content), 3):
        damaged.append(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
    for variant in damaged:
        path.write_bytes(variant)
        try:
            assert sd.load(path).fingerprint() == fingerprint  # zip has fields that mean nothing
        except sd.InputError as error:
            assert "is damaged" in str(error)
            refused += 1
    assert refused > len(damaged) / 2


def rewritten(tmp_path, meta, arrays):
    with zipfile.ZipFile(FIXTURES / "mlp.model") as file:
        members = {name: file.read(name) for name in file.namelist()}
    members["meta.json"] = json.dumps(json.loads(members["meta.json"]) | meta)
    for name, array in arrays.items():
        np.save(buffer := io.BytesIO(), array)
        members[f"{name}.npy"] = buffer.getvalue()
    with zipfile.ZipFile(tmp_path / "model", "w") as file:
        for name, content in members.items():
            file.writestr(name, content)
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("meta", "arrays", "cause"),
    [
        ({"version": 99}, {}, "Upgrade sepdask"),
        ({"threshold": float("nan")}, {}, "threshold"),
        ({"background": 9}, {}, "background"),
        ({"channels": [0, 2]}, {}, "channel"),
        ({"classes": [1, 2]}, {}, "do not fit"),
        ({}, {"classifier/weights0": np.ones((3, 8))}, "do not fit"),
        ({}, {"classifier/biases1": np.full(3, np.nan)}, "NaN"),
        ({}, {"features/bank1/factor0": np.ones((4, 9))}, "one kind and shape"),
        ({}, {"classifier/biases0": np.array([{}])}, "damaged"),
    ],
)
def test_whole_files_with_wrong_content_are_refused(tmp_path, meta, arrays, cause):
    with pytest.raises(sd.InputError, match=cause):
        sd.load(rewritten(tmp_path, meta, arrays))


def test_wrong_paths_are_refused(make_model, tmp_path):
    with pytest.raises(FileNotFoundError, match="no file"):
        sd.load(tmp_path / "absent")
    with pytest.raises(sd.InputError, match="is a FilterBank"):
        load_model(FIXTURES / "full.bank")
    with pytest.raises(sd.InputError, match="cannot be created"):
        make_model().save(FIXTURES / "full.bank/model")
