import imagecodecs
import numpy as np
import pytest
from PIL import Image

import sepdask as sd

RANDOM = np.random.default_rng(0).integers(0, 65536, (20, 30, 4), dtype=np.uint16)
MASK = RANDOM[..., 0] > 50000


def with_palette(indices, colours):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(np.ravel(colours).tolist())
    return picture


@pytest.mark.parametrize("suffix", ["png", "gif"])
@pytest.mark.parametrize(
    ("picture", "expected"),
    [
        (with_palette(MASK, [(0, 0, 0), (255, 255, 255)]), MASK * 255),
        (with_palette(~MASK, [(255, 255, 255), (0, 0, 0)]), MASK * 255),
        (with_palette(MASK, [(4, 2, 4), (252, 254, 252)]), MASK),
        (with_palette(~MASK, [(252, 254, 252), (4, 2, 4)]), MASK),
        (with_palette(RANDOM[..., 0] % 3, np.eye(3, dtype=int) * 255), RANDOM[..., 0] % 3),
        (Image.fromarray(RANDOM[..., 0].astype(np.uint8)), RANDOM[..., 0] % 256),
    ],
)
def test_palettes(tmp_path, suffix, picture, expected):
    picture.save(tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(sd.open_image(tmp_path / f"a.{suffix}"), expected)


def test_one_bit_mask(tmp_path):
    Image.fromarray(MASK).save(tmp_path / "a.png")
    assert sd.open_image(tmp_path / "a.png").to_numpy().tobytes() == MASK.tobytes()


def test_colour_keeps_sixteen_bits_and_loses_opacity(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(RANDOM))
    image = sd.open_image(tmp_path / "a.png").transpose("y", "x", "c")
    np.testing.assert_array_equal(image, RANDOM[..., :3])


def test_paint_on_a_transparent_layer_is_a_mask(tmp_path):
    layer = np.full((*MASK.shape, 4), 255, np.uint8)
    layer[..., 3] *= MASK
    Image.fromarray(layer).save(tmp_path / "a.png")
    assert sd.evaluate(MASK, MASK, mask=tmp_path / "a.png").voxels == MASK.sum()


def test_grey_saved_as_colour_is_one_channel_of_labels_but_three_of_an_image(tmp_path):
    Image.fromarray(MASK).convert("RGB").save(tmp_path / "a.png")
    assert sd.open_image(tmp_path / "a.png").sizes["c"] == 3
    assert sd.evaluate(tmp_path / "a.png", MASK).f1 == 1
    assert sd.evaluate(MASK, tmp_path / "a.png").f1 == 1


def test_jpeg(tmp_path):
    Image.new("RGB", (30, 20), (200, 100, 50)).save(tmp_path / "a.jpg", quality=95)
    means = sd.open_image(tmp_path / "a.jpg").mean(("y", "x"))
    np.testing.assert_allclose(means, (200, 100, 50), atol=2)


@pytest.mark.parametrize("suffix", ["png", "gif", "jpg"])
def test_a_truncated_file_is_refused(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(RANDOM[..., :3].astype(np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(sd.InputError, match="damaged"):
        sd.open_image(path)


def test_the_drive_observers_agree_as_published(data):
    scores = [
        sd.evaluate(
            data / f"drive/test/2nd_manual/{n:02}_manual2.gif",
            data / f"drive/test/1st_manual/{n:02}_manual1.gif",
        ).f1
        for n in range(1, 21)
    ]
    assert np.mean(scores) == pytest.approx(0.788, abs=5e-4)


def test_an_animation_that_is_cut_short_is_refused(tmp_path):
    first, *rest = map(
        Image.fromarray, np.random.default_rng(0).integers(0, 250, (3, 40, 48), "u1")
    )
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest)
    content = (tmp_path / "a.gif").read_bytes()
    for length in range(len(content) // 2, len(content) - 9, 400):
        (tmp_path / f"{length}.gif").write_bytes(content[:length])
        with pytest.raises(sd.InputError, match="damaged"):
            sd.open_image(tmp_path / f"{length}.gif")
