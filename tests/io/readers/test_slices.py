import pickle

import numpy as np
import pytest
import tifffile
from PIL import Image

import sepdask as sd
from sepdask.cli import main
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image, open_aligned

VALUES = np.random.default_rng(0).integers(0, 256, (12, 40, 48), np.uint8)


def write(folder, names, values=VALUES, **options):
    folder.mkdir(exist_ok=True)
    for name, plane in zip(names, values, strict=False):
        if name.endswith(".png"):
            Image.fromarray(plane).save(folder / name)
        else:
            tifffile.imwrite(folder / name, plane, **options)
    return folder


def test_a_folder_as_people_have_it(tmp_path):
    names = [f"{n}.{('tif', 'TIF', 'tiff')[n % 3]}" for n in range(1, 13)]
    folder = write(tmp_path / "Zoë's expérience [2]", names)
    for name in ("Thumbs.db", "._1.tif", ".DS_Store", "notes.txt"):
        (folder / name).write_bytes(b"\0\5\26\7")
    source = pickle.loads(pickle.dumps(as_image(folder)))
    assert source.axes == "zyx"
    np.testing.assert_array_equal(source.read(Region.whole(VALUES.shape))[0], VALUES)


@pytest.mark.parametrize("dtype", [">u2", ">i2", "i1", ">f4", "?"])
def test_types(tmp_path, dtype):
    values = ((VALUES[:3].astype(int) - 100) // 2).astype(dtype)
    write(tmp_path, ["0.tif", "10.tif", "20.tif"], values)
    np.testing.assert_array_equal(sd.open_image(tmp_path), values)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("1.tif 2.tif 4.tif", "slice 3 is missing, between 2.tif and 4.tif"),
        ("1.tif 3.tif", "slice 2 is missing"),
        ("1.tif 01.tif 2.tif", "same number"),
        ("1.tif 2.tif overview.tif", r"overview.tif is not named like 1.tif.*\*\.tif"),
        ("1.tif 2.tif 3.png", "3.png is not named like"),
        ("z1c0.tif z1c1.tif z2c0.tif z3c0.tif", r"more than one number.*z\*c0.tif"),
    ],
)
def test_what_is_not_one_series_is_refused(tmp_path, names, message):
    with pytest.raises(sd.InputError, match=message):
        sd.open_image(write(tmp_path, names.split()))


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("odd", [VALUES[0, :39], VALUES[0].astype(np.uint16)])
def test_an_odd_slice_is_named_on_opening(tmp_path, suffix, odd):
    write(tmp_path, [f"{n}.{suffix}" for n in range(3)], [VALUES[0], odd, VALUES[2]])
    with pytest.raises(sd.InputError, match=rf"1\.{suffix} .*same size and type"):
        as_image(tmp_path)


def test_a_pattern_picks_a_stack(tmp_path):
    write(tmp_path, [f"z{z}_c{c}.png" for z in range(8, 12) for c in range(3)])
    np.testing.assert_array_equal(sd.open_image(tmp_path / "z*_c1.png"), VALUES[1::3])
    with pytest.raises(FileNotFoundError, match="matches no"):
        sd.open_image(tmp_path / "*.tif")


@pytest.mark.parametrize(
    ("name", "options", "chunks"),
    [
        ("{}.tif", {}, (1, 1, 1)),
        ("{}.tif", {"compression": "zlib", "rowsperstrip": 8}, (1, 8, 48)),
        ("{}.tif", {"compression": "zlib", "tile": (16, 32)}, (1, 16, 32)),
        ("{}.png", {}, (1, 40, 48)),
    ],
)
def test_chunks_are_what_is_decoded(tmp_path, name, options, chunks):
    source = as_image(write(tmp_path, map(name.format, range(4)), **options))
    box = Region((1, 7, 30), (3, 19, 35))
    assert source.spatial_chunks == chunks
    np.testing.assert_array_equal(source.read(box)[0], VALUES[box.slices])


def test_a_changed_slice_changes_the_fingerprint(tmp_path):
    before = as_image(write(tmp_path, ["1.tif", "2.tif"])).fingerprint()
    assert as_image(tmp_path).fingerprint() == before
    write(tmp_path, ["2.tif"], compression="zlib")
    assert as_image(tmp_path).fingerprint() != before


def test_a_folder_of_stacks_needs_its_axes(tmp_path):
    stacks = VALUES.reshape(2, 6, 40, 48)
    write(tmp_path, ["t1.tif", "t2.tif"], stacks, imagej=True, metadata={"axes": "ZYX"})
    with pytest.raises(sd.InputError, match="--axes"):
        sd.open_image(tmp_path)
    np.testing.assert_array_equal(sd.open_image(tmp_path, axes="tzyx"), stacks)


@pytest.mark.parametrize("mode", ["1", "P", "L", "RGB"])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_masks_in_any_mode(tmp_path, mode, suffix):
    masks = VALUES[:3] > 128
    masks[0] = False
    for z, mask in enumerate(masks):
        Image.fromarray(mask).convert("L").convert(mode).save(tmp_path / f"{z}.{suffix}")
    image = as_image(VALUES[:3])
    if (mode, suffix) == ("RGB", "tif"):
        with pytest.raises(sd.InputError, match="one channel"):
            open_aligned(tmp_path, image, "mask")
    else:
        found = open_aligned(tmp_path, image, "mask").read(Region.whole(masks.shape))
        np.testing.assert_array_equal(found[0] != 0, masks)


def test_a_job_file_names_folders_of_slices(tmp_path, make_model):
    (tmp_path / "scans").mkdir()
    write(tmp_path / "scans/a", ["1.tif", "2.tif", "3.tif"])
    model = make_model("zyx")
    model.save(tmp_path / "m.sepdask")
    (tmp_path / "job.toml").write_text(
        'version = 1\ninputs = ["scans/*"]\n[[steps]]\nrun = "segment"\n'
        'model = "m.sepdask"\nout = "out/{name}.ome.zarr"\n'
    )
    with pytest.raises(SystemExit) as status:
        main(["run", str(tmp_path / "job.toml")])
    assert not status.value.code
    sd.segment(VALUES[:3], model, tmp_path / "expected.zarr")
    expected = sd.open_image(tmp_path / "expected.zarr")
    np.testing.assert_array_equal(sd.open_image(tmp_path / "out/a.ome.zarr"), expected)
