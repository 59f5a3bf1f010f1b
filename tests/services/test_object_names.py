"""Names and patterns mean in a store what they mean on a disk."""

import numpy as np

import sepdask as sd
from sepdask.storage.patterns import glob_urls


def test_an_output_with_brackets_is_not_taken_for_a_pattern(bucket, make_model):
    image = np.random.default_rng(0).integers(0, 100, (32, 32), np.uint8)
    model, plain, odd = make_model("yx"), f"{bucket}/well 2.zarr", f"{bucket}/well [2].zarr"
    sd.segment(image, model, plain)
    sd.segment(image.T, model, odd)
    assert not np.array_equal(sd.open_image(odd), sd.open_image(plain))
    sd.segment(image, model, odd, overwrite=True)
    assert np.array_equal(sd.open_image(odd), sd.open_image(plain))


def test_a_pattern_stays_out_of_a_zarr_store_of_any_name(s3, bucket):
    for key in ("day/a.tif", "day/brain/zarr.json", "day/brain/c.0.0", "old/.zarray", "old/0.0"):
        s3.pipe(f"{bucket}/{key}", b"x")
    assert glob_urls(f"{bucket}/**/*.*") == [f"{bucket}/day/a.tif"]
    assert glob_urls(f"{bucket}/**/b*") == [f"{bucket}/day/brain"]


def test_a_pattern_matches_an_accent_however_it_is_spelled(s3, bucket):
    s3.pipe(f"{bucket}/Hu\u0308lle.tif", b"x")
    assert glob_urls(f"{bucket}/H\u00fcl*") == [f"{bucket}/Hu\u0308lle.tif"]
