import base64
import io
import re

import numpy as np
import PIL.Image
import tifffile

import sepdask as sd


def test_the_report_counts_and_outlines_the_objects_of_a_region(make_model, tmp_path):
    image = np.random.default_rng(0).uniform(-200, 300, (60, 60)).astype("f4")
    tifffile.imwrite(tmp_path / "a.tif", image)
    options = {"voxel_size": (0.5, 0.5), "region": "10:,:"}
    sd.segment(tmp_path / "a.tif", make_model("yx"), tmp_path / "seg", **options)
    done = sd.label_objects(
        tmp_path / "seg",
        tmp_path / "o",
        region="5:45,20:",
        report=tmp_path / "r.html",
    )
    page = (tmp_path / "r.html").read_text()
    assert f"<b>{done.objects}</b><span>objects" in page
    assert "objects by size" in page
    assert 'style="width:25.00%">5 µm' in page
    stored = re.search(r'alt="outlines over the image".*?base64,([^"]*)', page)[1]
    drawn = np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(stored))))
    assert np.corrcoef(drawn[6::12, 6::12, 0].ravel(), image[15:55, 20:].ravel())[0, 1] > 0.99
    assert (drawn[..., 0] != drawn[..., 1]).any()


def test_merged_objects_are_pointed_out(tmp_path):
    mask = np.zeros((40, 40), bool)
    mask[:4, np.arange(40) % 8 < 4] = mask[10:30] = True
    sd.label_objects(mask, tmp_path / "o", report=tmp_path / "r.html")
    assert '"warning">The sizes suggest merged objects: 91%' in (tmp_path / "r.html").read_text()
