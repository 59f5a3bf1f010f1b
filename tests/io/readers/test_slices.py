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
        ("0.tif 25.tif 75.tif 100.tif", "slice 50 is missing"),
        ("z0.5.tif z1.0.tif z2.0.tif", "slice 1.5 is missing"),
        ("1_z0.8.tif 2_z1.6.tif 4_z3.2.tif", "slice 3 is missing"),
        ("1_c0.tif 2_c0.tif 3_c0.tif 4_r1.tif", "not named like"),
        ("1_t0.tif 2_t0.tif 3_t1.tif 4_t1.tif", "more than one number"),
        ("1.tif 01.tif 2.tif", "same number"),
        ("1.tif 2.tif overview.tif", "overview.tif is not named like 1.tif"),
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
    write(tmp_path, ["a1.tif", "a2.tif"], stacks, imagej=True, metadata={"axes": "ZYX"})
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


@pytest.mark.parametrize(
    "names",
    [
        [f"slice_{i:05}_z={1.98 + 0.008 * i:.4f}um.tif" for i in range(7)],
        [f"slice_{i}_z={0.016 - 0.008 * i:.3f}um.tif" for i in range(7)],
        [f"{100 - 3 * i}nm_{i + 8}.tif" for i in range(7)],
        [f"{round(12340 + 17.6 * i):06}.tif" for i in range(7)],
        [f"{10 * round(2.5 * i):06}.png" for i in range(7)],
        [f"z{0.25 * i:g}.tif" for i in range(7)],
        [f"z{i - 3}.tif" for i in range(7)],
        [f"z={i - 9}.tif" for i in range(7)],
        [f"scan-1.{i + 8}.tif" for i in range(7)],
        [f"z{z}.tif" for z in (1.502, 2.998, 4.507, 6.001)],
    ],
    ids=lambda names: names[1],
)
def test_names_with_positions(tmp_path, names):
    np.testing.assert_array_equal(sd.open_image(write(tmp_path, names)), VALUES[: len(names)])


@pytest.mark.parametrize(
    "names",
    [
        "1.tif 2.tif 3.tif overview.tif",
        "s1.tif s2.tif s3.tif s1_mask.tif",
        "a[1]_1.tif a[1]_2.TIF a[1]_3.tiff b.png",
        "m0_1_z0.8.tif m0_2_z1.6.tif m0_3_z2.4.tif m1_1_z0.8.tif m1_2_z1.6.tif m1_3_z2.4.tif",
    ],
)
def test_a_suggested_pattern_works(tmp_path, names):
    with pytest.raises(sd.InputError, match="pattern in quotes") as refusal:
        sd.open_image(write(tmp_path, names.split()))
    np.testing.assert_array_equal(sd.open_image(str(refusal.value).split("'")[-2]), VALUES[:3])


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize("one_bit", [0, 1])
def test_masks_that_mix_one_and_eight_bits(tmp_path, suffix, white, one_bit):
    masks = VALUES[:3] > 128
    planes = [m if z == one_bit else m * np.uint8(white) for z, m in enumerate(masks)]
    write(tmp_path, [f"{z}.{suffix}" for z in range(3)], planes)
    np.testing.assert_array_equal(sd.open_image(tmp_path), masks * white)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("kept", [0, 900])
def test_slices_up_to_where_the_acquisition_stopped(tmp_path, suffix, kept):
    last = write(tmp_path, [f"{z}.{suffix}" for z in range(4)]) / f"3.{suffix}"
    last.write_bytes(last.read_bytes()[:kept])
    for place in (tmp_path, tmp_path / f"*.{suffix}"):
        with pytest.raises(sd.InputError, match=rf"3\.{suffix} is damaged") as refusal:
            sd.open_image(place)
        np.testing.assert_array_equal(sd.open_image(str(refusal.value).split("'")[-2]), VALUES[:3])


@pytest.mark.parametrize(
    ("name", "axis"),
    [
        ("img_channel000_position000_time{:09}_z000.tif", "t"),
        ("img_{:09}_DAPI_000.tif", "t"),
        ("img_000000000_DAPI_{:03}.tif", "z"),
        ("t{:03}.tif", "t"),
        ("t001_z{:03}.tif", "z"),
        ("out{}.tif", "z"),
        ("frame_{}.tif", "z"),
    ],
)
def test_names_say_whether_the_files_are_time_points(tmp_path, name, axis):
    write(tmp_path, [name.format(n) for n in range(3)])
    assert sd.open_image(tmp_path).dims == (axis, "y", "x")


@pytest.mark.parametrize("name", ["scan_Pos{}.tif", "tile_{}.tif", "Angle{}.tif"])
def test_positions_tiles_and_angles_are_picked_by_number(tmp_path, name):
    write(tmp_path, [name.format(n) for n in range(3)])
    with pytest.raises(sd.InputError, match="not one image"):
        sd.open_image(tmp_path)
    np.testing.assert_array_equal(sd.open_image(tmp_path / "2"), VALUES[2])
    np.testing.assert_array_equal(sd.open_image(tmp_path, axes="zyx"), VALUES[:3])


def test_channels_up_to_where_the_acquisition_stopped(tmp_path):
    write(tmp_path, [f"ch{c}_z{z}.tif" for c in range(2) for z in range(4)])
    (tmp_path / "ch1_z3.tif").write_bytes(b"")
    with pytest.raises(sd.InputError, match="damaged") as refusal:
        sd.open_image(tmp_path)
    image = sd.open_image(str(refusal.value).split("'")[-2])
    np.testing.assert_array_equal(image, [VALUES[:3], VALUES[4:7]])


def test_slices_that_kept_the_description_of_their_stack(tmp_path):
    text = "ImageJ=1.54\nimages=3\nslices=3\n"
    write(tmp_path, ["0.tif", "1.tif", "2.tif"], description=text, metadata=None)
    np.testing.assert_array_equal(sd.open_image(tmp_path), VALUES[:3])
