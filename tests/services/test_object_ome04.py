import numpy as np
import pytest

import sepdask as sd
from sepdask.io.output.object_folder import ObjectFolder
from sepdask.jobs.inspect.info import info

IMAGE = np.random.default_rng(0).integers(0, 100, (30, 520), np.uint8)
OLD = {"ome_version": "0.4", "chunk": 256}


class Killed(BaseException):
    pass


def test_a_0_4_output_in_a_store(make_model, s3, bucket, tmp_path, monkeypatch):
    model, out = make_model("yx"), f"{bucket}/out"
    here = sd.segment(IMAGE, model, tmp_path / "out", **OLD).output
    local = {str(p.relative_to(here)): p.read_bytes() for p in here.rglob("*") if p.is_file()}

    def files():
        root = out.removeprefix("s3://")
        return {path[len(root) + 1 :]: s3.cat_file(path) for path in s3.find(root)}

    def dying(folder, key, document, write=ObjectFolder._write_if_absent):
        if key == ".zgroup":
            raise Killed
        write(folder, key, document)

    def kill_while_creating(**options):
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(ObjectFolder, "_write_if_absent", dying)
            sd.segment(IMAGE, model, out, **OLD, **options)

    kill_while_creating()
    sd.segment(IMAGE, model, out, part="0/2")
    assert not info(out)["finished"]
    with pytest.raises(sd.InputError, match="not finished"):
        sd.open_image(f"{out}/labels/segmentation")
    sd.segment(IMAGE, model, out)
    assert files() == local
    np.testing.assert_array_equal(sd.open_image(out), sd.open_image(here))

    s3.rm(f"{out}/0/0/0/0")
    s3.pipe(f"{out}/labels/segmentation/0/0/1", local["labels/segmentation/0/0/0"])
    with pytest.raises(sd.InputError, match="it is missing"):
        sd.open_image(out).load()
    with pytest.raises(sd.InputError, match="not what sepdask wrote"):
        sd.open_image(f"{out}/labels/segmentation").load()
    assert set(sd.verify(out, repair=True).damage) == {"0/0/0/0", "labels/segmentation/0/0/1"}
    assert sd.segment(IMAGE, model, out).voxels == 30 * 512
    assert files() == local

    kill_while_creating(overwrite=True)
    assert sd.segment(IMAGE, model, out).voxels == 0
    kill_while_creating(overwrite=True)
    sd.segment(IMAGE, model, out, overwrite=True, **OLD)
    assert files() == local

    sd.segment(IMAGE, model, out, overwrite=True)
    assert [path.rpartition("/")[2] for path in s3.ls(bucket, refresh=True)] == ["out"]
    assert not [key for key in files() if "/.z" in f"/{key}"]
