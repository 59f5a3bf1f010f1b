"""The formats of the `formats` extra, and channels in folders, in an object store."""

import pickle

import numpy as np
import pytest
import tifffile

import sepdask as sd
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image

nibabel, ts = map(pytest.importorskip, ("nibabel", "tensorstore"))

VALUES = np.random.default_rng(0).integers(1, 2**16, (2, 3, 20, 30), np.uint16)


def test_chunks_gzip_and_channels(tmp_path, s3, bucket):
    for driver, name, values in (
        ("n5", "a.n5/raw/s0", VALUES[0]),
        ("neuroglancer_precomputed", "volume", VALUES),
    ):
        spec = {"driver": driver, "kvstore": f"file://{tmp_path}/{name}/"}
        layout = ts.ChunkLayout(read_chunk_shape=[16, 16, 2, 2][: values.ndim])
        array = ts.open(
            spec, create=True, dtype="uint16", shape=values.T.shape, chunk_layout=layout
        )
        array.result()[...] = values.T
    nibabel.save(nibabel.Nifti1Image(VALUES[0].T, np.eye(4)), tmp_path / "a.nii.gz")
    for c, z in np.ndindex(2, 3):
        (tmp_path / f"brain/ch{c}").mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(tmp_path / f"brain/ch{c}/{z}.tif", VALUES[c, z])
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    s3.pipe({f"{bucket}/{path.relative_to(tmp_path)}": path.read_bytes() for path in files})
    box = Region((1, 4, 6), (3, 19, 20))
    for name, n in {
        "a.n5": 1,
        "a.nii.gz": 1,
        "volume": 2,
        "brain": 2,
        "brain/{ch0,ch1}": 2,
    }.items():
        image = pickle.loads(pickle.dumps(as_image(f"{bucket}/{name}")))
        np.testing.assert_array_equal(image.read(box), VALUES[:n, *box.slices], err_msg=name)
    before = as_image(f"{bucket}/a.n5").fingerprint()
    s3.pipe(f"{bucket}/a.n5/raw/s0/0/0/0", b"\0")
    assert as_image(f"{bucket}/a.n5").fingerprint() != before
    with pytest.raises(sd.InputError, match="damaged"):
        sd.open_image(f"{bucket}/a.n5").load()
