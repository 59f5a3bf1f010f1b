import numpy as np
import pytest

import sepdask as sd
from sepdask.io.output.object_folder import ObjectFolder

FRAMES = np.random.default_rng(0).integers(1, 100, (2, 6, 8), np.uint8)


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _in_two_stages(monkeypatch):
    monkeypatch.setattr("sepdask.jobs.convert.staging._direct_block", lambda *_: None)


def convert(out, **options):
    return sd.convert(FRAMES, out, axes="tyx", **options)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_staging_in_a_store_is_removed_and_nothing_else(s3, bucket, version):
    out = f"{bucket}/out"
    s3.pipe(f"{out}.staging2/notes", b"mine")
    convert(out, part="0/2", ome_version=version)
    assert s3.find(f"{out}.staging/0/c")
    assert convert(out).blocks_skipped == 1
    assert not s3.find(f"{out}.staging")
    assert s3.cat_file(f"{out}.staging2/notes") == b"mine"
    assert s3.exists(f"{out}/.zgroup") == (version == "0.4")
    np.testing.assert_array_equal(sd.open_image(out), FRAMES)


def test_half_removed_staging_is_not_taken_for_whole(s3, bucket, monkeypatch):
    out = f"{bucket}/out"

    def dying(folder, key, delete=ObjectFolder.delete):
        delete(folder, key)
        if key.startswith("0/c/"):
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(ObjectFolder, "delete", dying)
        convert(out)
    s3.rm(f"{out}/0/c", recursive=True)
    assert sd.verify(out, repair=True).shards_dropped == 2
    convert(out)
    assert not s3.find(f"{out}.staging")
    np.testing.assert_array_equal(sd.open_image(out), FRAMES)
