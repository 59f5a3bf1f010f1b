import numpy as np
import pytest
import zarr
from scipy import ndimage

import sepdask as sd
from sepdask.cli import main
from sepdask.io.image.opening import as_image
from sepdask.io.image.views import cropped

LABELS = "labels/segmentation/0"
SHAPE = (10, 30, 36)
BOX = np.s_[3:8, 0:13, 17:31]


@pytest.fixture(scope="module")
def image():
    return np.random.default_rng(0).normal(50, 30, SHAPE).astype(np.float32)


def read(out, path="0"):
    return zarr.open_array(out / path, mode="r")[...]


def translation(out):
    image = zarr.open_group(out, mode="r").attrs["ome"]["multiscales"][0]
    return image["datasets"][0]["coordinateTransformations"][1]["translation"]


def test_a_preview_is_that_part_of_the_full_run_and_is_scored_as_such(make_model, image, tmp_path):
    model, mask = make_model(), np.random.default_rng(1).random((5, 15, 18)) > 0.3
    options = {"mask": mask, "probabilities": "float32", "uncertainty": True}
    options["voxel_size"] = (2, 0.5, 0.25)
    full = sd.segment(image, model, tmp_path / "full", **options).output
    part = sd.segment(image, model, tmp_path / "part", region=BOX, block=7, **options).output
    assert read(part).tobytes() == read(full)[:, *BOX].tobytes()
    np.testing.assert_array_equal(read(part, LABELS), read(full, LABELS)[BOX])
    assert translation(part) == [0, 6, 0, 4.25]
    assert translation(part / "labels/segmentation") == [6, 0, 4.25]

    truth, inside = image > 50, np.zeros(SHAPE, bool)
    inside[BOX] = mask.repeat(2, 0).repeat(2, 1).repeat(2, 2)[BOX]
    expected = sd.evaluate(full, truth, mask=inside)
    for scores in (
        sd.evaluate(part, truth, mask=mask),
        sd.evaluate(part, truth[BOX], mask=inside[BOX]),
    ):
        assert (scores.f1, scores.auc, scores.voxels) == (expected.f1, expected.auc, inside.sum())
    with pytest.raises(sd.InputError, match="its region"):
        sd.segment(image, model, part, region="2:7,0:13,17:31", **options)
    with pytest.raises(sd.InputError, match="preview of a region"):
        sd.segment(image, model, tmp_path / "masked", mask=part)


def test_a_preview_is_not_scored_against_another_place(make_model, image, tmp_path):
    here, there = (
        sd.segment(image, make_model(), tmp_path / name, region=region).output
        for name, region in {"here": ":,:15,:18", "there": ":,15:,18:"}.items()
    )
    assert sd.evaluate(here, here).f1 == 1
    with pytest.raises(sd.InputError, match="previews of the same region"):
        sd.evaluate(here, there)
    with pytest.raises(sd.InputError, match="previews of the same region"):
        sd.evaluate(here, here, mask=there)
    with pytest.raises(sd.InputError, match="has the preview's shape"):
        sd.evaluate(here, image > 50, mask=np.ones((10, 15, 18), bool))


def test_a_preview_of_a_coarser_level_is_scored_at_that_level(make_model, tmp_path):
    plane = np.random.default_rng(0).normal(50, 30, (520, 24)).astype(np.float32)
    model = make_model("yx")
    stored = sd.denoise(plane, out=tmp_path / "in", sigma=0).output
    labels = sd.segment(plane, model, tmp_path / "truth").output
    options = {"level": 1, "region": "100:200,2:", "ome_version": "0.4"}
    part = sd.segment(stored, model, tmp_path / "part", **options).output
    truth = read(labels, "labels/segmentation/1")[100:200, 2:]
    assert sd.evaluate(part, labels, level=1).f1 == sd.evaluate(read(part, LABELS), truth).f1


def test_a_thin_preview_counts_its_halo_in_memory(make_model, tmp_path):
    stack = zarr.create_array(tmp_path / "in", shape=(64, 512, 512), dtype="f4", chunks=(8, 64, 64))
    options = {"region": "30:31,:,:", "block": (1, 512, 512), "dry_run": True}
    near, far = (
        sd.segment(stack, make_model(size=(n, 5, 5)), tmp_path / "out", **options) for n in (1, 9)
    )
    assert near.shape == (1, 512, 512)
    assert far.worker_memory - near.worker_memory >= 8 * 512 * 512 * 4


def test_a_denoised_preview_of_one_channel_is_that_of_the_full_run(tmp_path):
    rng = np.random.default_rng(0)
    clean = ndimage.gaussian_filter(rng.normal(0, 300, (2, 48, 50)), (0, 3, 3))
    noisy = (clean + rng.normal(0, [[[4]], [[9]]], clean.shape)).astype(np.float32)
    zarr.create_array(tmp_path / "in", data=noisy, dimension_names=list("cyx"))
    full = sd.denoise(tmp_path / "in", out=tmp_path / "full", stride=3, method="rank1").output
    flags = "--stride 3 --method rank1 --region 11:30,20: --channel 1 --voxel-size 2,3 --block 16"
    with pytest.raises(SystemExit, match="0"):
        main(["denoise", str(tmp_path / "in"), "--out", str(tmp_path / "p"), *flags.split()])
    assert read(tmp_path / "p").tobytes() == read(full)[1:, 11:30, 20:].tobytes()
    assert np.abs(read(full) - clean).mean() < 0.7 * np.abs(noisy - clean).mean()
    assert translation(tmp_path / "p") == [0, 22, 60]
    with pytest.raises(sd.InputError, match="region cannot be used without out"):
        sd.denoise(noisy[0], region="0:9,0:9")


def test_denoise_can_leave_nan_as_a_mask_would():
    noisy = np.random.default_rng(0).normal(50, 5, (40, 44))
    noisy[5:12, 20:30] = np.nan
    options = {"method": "rank1", "stride": 3}
    with pytest.raises(sd.InputError, match="skip_nan"):
        sd.denoise(noisy, **options)
    result = sd.denoise(noisy, skip_nan=True, **options)
    np.testing.assert_array_equal(np.isnan(result), np.isnan(noisy))
    assert np.nanstd(result) < 2.5
    options = {"sigma": 5, "dictionary": sd.Dictionary(np.eye(16).reshape(16, 4, 4))}
    np.testing.assert_array_equal(
        sd.denoise(noisy, skip_nan=True, **options),
        sd.denoise(noisy, mask=np.isfinite(noisy), **options),
    )


def test_a_converted_region_is_not_taken_for_a_coarser_mask(image, tmp_path):
    truth = (image > 50).astype(np.uint8)
    coarse = sd.convert(truth[:, ::2, ::2], tmp_path / "coarse").output
    assert sd.evaluate(truth, truth, mask=coarse).voxels == 4 * truth[:, ::2, ::2].sum()
    corner = sd.convert(cropped(as_image(truth), ":,:15,:18"), tmp_path / "corner").output
    with pytest.raises(sd.InputError, match="copy of a region"):
        sd.evaluate(truth, truth, mask=corner)
