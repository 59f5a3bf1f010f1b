import json

import numpy as np
import pytest
import tifffile

import sepdask as sd
from sepdask.cli import main


def test_a_nightly_run_from_bucket_to_bucket(
    minio, s3, bucket, make_model, tmp_path, capsys, monkeypatch
):
    def states(min_age):
        (tmp_path / "job.toml").write_text(
            f"""
            version = 1
            inputs = "{bucket}/raw/*.tif"
            min_age = "{min_age}"
            [storage]
            endpoint = "{minio.url}"
            [[steps]]
            run = "segment"
            model = "{bucket}/axons.sepdask"
            out = "{bucket}/out/{{name}}.ome.zarr"
            """
        )
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")  # the file's must be used
            main(["run", str(tmp_path / "job.toml"), "--json"])
        out, err = capsys.readouterr()
        assert out, err
        return [each["state"] for each in json.loads(out)["inputs"]]

    def upload(name, seed):
        image = np.random.default_rng(seed).integers(0, 100, (32, 48), dtype=np.uint8)
        tifffile.imwrite(tmp_path / "image.tif", image)
        s3.pipe_file(f"{bucket}/raw/{name}", (tmp_path / "image.tif").read_bytes())
        return image

    model = make_model("yx")
    model.save(tmp_path / "model")
    s3.pipe_file(f"{bucket}/axons.sepdask", (tmp_path / "model").read_bytes())
    upload("a.tif", 0)
    upload("._a.tif", 0)
    assert states("1 hour") == ["waiting"]
    assert states("1 ms") == ["done"]
    image = upload("b.tif", 1)
    assert states("1 ms") == ["finished", "done"]
    sd.segment(image, model, tmp_path / "expected")
    made = sd.open_image(f"{bucket}/out/b.ome.zarr")
    assert np.array_equal(made, sd.open_image(tmp_path / "expected"))
    upload("a.tif", 2)
    assert states("0 s") == ["stale", "finished"]
