"""MRC, NIfTI and NRRD, as their own libraries write them."""

import gzip
import struct
import sys

import numpy as np
import pytest

import sepdask as sd
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image
from sepdask.io.readers.formats import gzipped

mrcfile, nibabel, nrrd = map(pytest.importorskip, ("mrcfile", "nibabel", "nrrd"))

VALUES = np.random.default_rng(0).integers(1, 2**15, (2, 5, 6, 7), np.int16)
STACK = VALUES[0]


def write(path, values=STACK):
    """With voxels of 3, 2 and 1 micrometres along z, y and x."""
    if ".mrc" in path.name:
        compression = "gzip" if path.suffix == ".gz" else None
        with mrcfile.new(path, values, compression, overwrite=True) as file:
            file.voxel_size = (1e4, 2e4, 3e4)
    elif path.suffix in (".nrrd", ".nhdr"):
        header = {"spacings": [1, 2, 3], "units": ["um"] * 3, "encoding": path.stem}
        nrrd.write(str(path), values.T, header)
    else:
        kind = nibabel.Nifti2Image if path.name[0] == "2" else nibabel.Nifti1Image
        image = kind(values.T, np.diag([1, 2, 3, 1]))
        image.header.set_xyzt_units("micron")
        nibabel.save(image, path)
    return path


NAMES = ["a.mrc", "a.mrc.gz", "1.nii", "2.nii", "1.nii.gz", "raw.nrrd", "gzip.nrrd", "bzip2.nrrd"]


@pytest.mark.parametrize("name", [*NAMES, "1.hdr", "1.img", "raw.nhdr", "gzip.nhdr", "text.nrrd"])
def test_pixels_spacing_and_changes(tmp_path, check, name):
    image = check(write(tmp_path / name), STACK, "zyx")
    assert image.voxel_size == (3, 2, 1)
    assert as_image(write(tmp_path / name, VALUES[1])).fingerprint() != image.fingerprint()


@pytest.mark.parametrize("name", ["a.mrc", "1.nii.gz", "gzip.nrrd"])
def test_from_a_web_server(tmp_path, web, check, name):
    write(tmp_path / name)
    check(f"{web}/{name}", STACK, "zyx")


@pytest.mark.parametrize("name", NAMES)
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    path = write(tmp_path / name)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(sd.InputError, match="damaged"):
        as_image(path)


@pytest.mark.parametrize("name", ["a.mrc", "1.nii", "raw.nrrd", "1.nii.gz"])
def test_planes_beyond_the_declared_count_are_refused(tmp_path, name):
    path, plane = write(tmp_path / name), STACK[0].tobytes()
    old = path.read_bytes()
    is_gzipped = name.endswith(".gz")
    path.write_bytes(gzip.compress(gzip.decompress(old) + plane) if is_gzipped else old + plane)
    with pytest.raises(sd.InputError, match=r"more .*than its header declares"):
        as_image(path)


def test_gzip_is_resumed_in_the_middle_and_its_checksum_verified(tmp_path, check, monkeypatch):
    monkeypatch.setattr(gzipped, "_SEGMENT", 100)
    monkeypatch.setattr(gzipped, "_PIECE", 37)
    content, path = write(tmp_path / "1.nii").read_bytes(), tmp_path / "b.nii.gz"
    path.write_bytes(gzip.compress(content[:450]) + gzip.compress(content[450:]))
    image = check(path, STACK, "zyx")
    decoded, original = [], gzipped._Index._decompress
    monkeypatch.setattr(
        gzipped._Index, "_decompress", lambda *args: decoded.append(args[2]) or original(*args)
    )
    image.read(Region((4, 0, 0), (5, 6, 7)))
    assert decoded == [6, 7]
    flipped = bytearray(gzip.compress(content, 0))
    flipped[-20] ^= 1
    path.write_bytes(flipped)
    with pytest.raises(sd.InputError, match="damaged"):
        sd.open_image(path).load()


def test_mrc_axis_order_tilt_series_and_imod_bytes(tmp_path, check):
    path = write(tmp_path / "a.mrc")
    with mrcfile.open(path, "r+") as file:
        file.header.mapc, file.header.mapr, file.header.maps = 3, 1, 2
    assert check(path, STACK.transpose(2, 0, 1), "zyx").voxel_size == (3, 2, 1)
    with mrcfile.new(path, STACK.astype("i1"), overwrite=True) as file:
        file.set_image_stack()
    check(path, STACK.astype("i1"), "tyx")
    content = bytearray(path.read_bytes())
    struct.pack_into("<2i", content, 152, 1146047817, 0)
    path.write_bytes(content)
    check(path, STACK.astype("u1"), "zyx", axes="zyx")


def test_nifti_scaling_time_origin_and_colour(tmp_path, check):
    affine = np.eye(4)
    affine[:3, 3] = 7, 8, 9
    image = nibabel.Nifti1Image(VALUES.T / 7 - 3, affine, dtype="u2")
    nibabel.save(image, path := tmp_path / "a.nii")
    found = check(path, nibabel.load(path).get_fdata().T, "tzyx")
    assert found.origin == {"z": 9, "y": 8, "x": 7}
    rgb = np.stack([STACK, STACK // 2, STACK // 3]).astype("u1")
    packed = np.rec.fromarrays(rgb, names="R,G,B").T
    nibabel.save(nibabel.Nifti1Image(packed, affine), path := tmp_path / "b.nii")
    check(path, rgb, "czyx")


@pytest.mark.parametrize(("kind", "axes"), [("vector", "czyx"), ("time", "tzyx")])
def test_nrrd_kinds_and_directions(tmp_path, check, kind, axes):
    header = {"kinds": [kind, "domain", "domain", "domain"], "space dimension": 3}
    header |= {"space directions": [[np.nan] * 3, [0, -1, 0], [2, 0, 0], [0, 0, 3]]}
    header |= {"space units": ["um"] * 3, "space origin": np.array([1.0, 2, 3])}
    nrrd.write(str(path := tmp_path / "a.nrrd"), np.moveaxis(VALUES, 0, -1).T, header)
    path.write_bytes(path.read_bytes().replace(b'"um"', '"µm"'.encode()))
    image = check(path, VALUES, axes)
    assert (image.voxel_size, image.origin) == ((3, 2, 1), {"z": 3})
    assert set(image.units.values()) == {"micrometer"}


@pytest.mark.parametrize(
    ("name", "content", "module", "package"),
    [
        ("a.nd2", b"\xda\xce\xbe\x0a", "nd2", "ND2.*nd2"),
        ("a.czi", b"ZISRAWFILE", "pylibCZIrw.czi", "CZI.*pylibCZIrw"),
        ("a.lif", b"p\0\0\0....*....<\0", "liffile", "LIF.*liffile"),
        ("a.mrc", b"0", "mrcfile.mrcinterpreter", "MRC.*mrcfile"),
        ("a.nii.gz", b"0", "nibabel", "NIfTI.*nibabel"),
        ("a.nrrd", b"NRRD0004", "nrrd", "NRRD.*pynrrd"),
    ],
)
def test_without_the_extra(tmp_path, monkeypatch, name, content, module, package):
    (tmp_path / name).write_bytes(content)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(sd.InputError, match=package) as refusal:
        as_image(tmp_path / name)
    assert "pip install '.[formats]'" in str(refusal.value)


def test_nrrd_labels_and_units_of_single_axes(tmp_path):
    nrrd, path, values = pytest.importorskip("nrrd"), str(tmp_path / "a.nrrd"), np.ones((4, 3, 2))
    nrrd.write(path, values, {"kinds": ["domain"] * 3, "labels": ["x", "y", "time"]})
    assert as_image(path).axes == "tyx"
    nrrd.write(path, values, {"space directions": np.diag([1.0, 2, 3]), "units": ["mm"] * 3})
    assert as_image(path).voxel_size == (3000, 2000, 1000)
