import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

import sepdask as sd

MASK = np.zeros((9, 40, 60), "u1")
MASK[3:6, 10:13] = MASK[2:7, 25:30] = 1


def picture(page, caption):
    data = re.search(f'alt="{caption}[^>]*base64,([^"]*)', page)[1]
    return np.array(Image.open(io.BytesIO(base64.b64decode(data)))).astype(int)


@pytest.mark.parametrize("is_stored", [False, True])
def test_the_totals_the_radii_and_the_centrelines_over_the_mask(tmp_path, is_stored):
    np.save(tmp_path / "mask.npy", MASK)
    source, page = tmp_path / "mask.npy" if is_stored else MASK, tmp_path / "page.html"
    options = {"voxel_size": (2, 2, 2), "region": ":,5:,:"}
    report = sd.measure_tubes(source, tmp_path / "out", report=page, **options)
    text = page.read_text("utf-8")
    assert f"{report.total.length:.1f} µm" in text and "length by radius" in text
    lines, image = picture(text, "centrelines"), picture(text, "image")
    np.testing.assert_array_equal(image[..., 0] > 0, MASK[4, 5:])
    assert lines[[6, 22], 30].tolist() == [[255, 0, 0], [255, 255, 0]]
    assert lines[5, 30].tolist() == [102] * 3


def test_an_output_with_nothing_in_it_or_unfinished(tmp_path):
    sd.measure_tubes(0 * MASK, tmp_path / "empty")
    assert "no centrelines" in sd.write_report(tmp_path / "empty", tmp_path / "a.html").read_text(
        "utf-8"
    )
    sd.measure_tubes(MASK, tmp_path / "part", part="0/1")
    assert "is unfinished" in sd.write_report(tmp_path / "part", tmp_path / "b.html").read_text(
        "utf-8"
    )
