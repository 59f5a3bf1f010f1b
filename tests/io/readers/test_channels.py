"""Channels that are kept in separate folders or files."""

import numpy as np
import pytest
import tifffile

import sepdask as sd
from sepdask.io.image.opening import as_image

VALUES = np.random.default_rng(0).integers(0, 2**16, (2, 5, 6, 8), np.uint16)


def write(folder, template, words, values=VALUES):
    """``template`` has a place for the channel's word, and may have one for the slice's number."""
    for word, stack in zip(words, values, strict=True):
        for z, part in enumerate(stack) if "{z" in template else [(0, stack)]:
            path = folder / template.format(c=word, z=z + 486)
            path.parent.mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(path, part, photometric="minisblack")
    return folder


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{c}/{z:06}.tiff", ("Ex_488_Em_525", "Ex_561_Em_600")),
        ("{c}/{z}.tif", ("488", "647")),
        ("scan_{c}_Z{z}.tif", ("C00", "C01")),
        ("scan_z{z}_{c}.tif", ("ch2", "ch10")),
        ("Mag1_Tile0_{c}_Sh0.tiff", ("Ch488", "Ch561")),
        ("brain_{c}.tif", ("DAPI", "GFP")),
    ],
)
def test_a_folder_of_channels_is_one_image(tmp_path, template, words):
    write(tmp_path, template, words)
    (tmp_path / "metadata.json").write_text("{}")
    for path in (tmp_path, tmp_path / "*"):
        image = sd.open_image(path)
        assert (image.dims, as_image(path).channel_names) == (tuple("czyx"), words)
        np.testing.assert_array_equal(image, VALUES)


def test_channels_of_any_name_are_listed(tmp_path):
    write(tmp_path, "{c}/{z}.tif", ("nuclei", "vessels"))
    paths = [tmp_path / "vessels", tmp_path / "nuclei"]
    for source in (paths, tmp_path / "{vessels,nuclei}", tmp_path / "{vessels, nuclei}/*.tif"):
        image = sd.open_image(source)
        np.testing.assert_array_equal(image, VALUES[::-1])
        assert as_image(image).channel_names == ("vessels", "nuclei")
    with pytest.raises(FileNotFoundError):
        as_image(tmp_path)  # they might as well be two specimens


def test_what_is_not_one_image_is_refused(tmp_path):
    write(tmp_path / "a", "{c}/{z}.tif", ("ch0", "ch1"))
    (tmp_path / "a/ch1/490.tif").unlink()
    with pytest.raises(sd.InputError, match="not channels of one image"):
        as_image(tmp_path / "a")
    write(tmp_path / "b", "{c}/{z}.tif", ("ch0", "ch1", "vessels"), VALUES[[0, 1, 1]])
    with pytest.raises(sd.InputError, match="ch0, ch1, vessels") as refusal:
        as_image(tmp_path / "b")
    np.testing.assert_array_equal(sd.open_image(str(refusal.value).split("'")[-2]), VALUES)
    write(tmp_path / "c", "{c}/{z}.tif", ("left_ch0", "right_ch1"))
    with pytest.raises(sd.InputError, match="not one image"):
        as_image(tmp_path / "c")
    with pytest.raises(sd.InputError, match="has voxels of"):
        sd.open_image([sd.open_image(VALUES[0], voxel_size=(z, 1, 1)) for z in (2, 3)])


def test_a_command_converts_them_and_notices_a_change(tmp_path, run):
    folder, out = write(tmp_path / "scan", "{c}/{z}.tif", ("a", "b")), tmp_path / "out.zarr"
    command = "convert", folder / "{a,b}", "--out"
    assert run(*command, out)[0] == 0
    np.testing.assert_array_equal(sd.open_image(out), VALUES)
    assert as_image(out).channel_names == ("a", "b")
    assert run(*command, folder / "b", "--overwrite")[0] == 2
    tifffile.imwrite(folder / "b/487.tif", VALUES[0, 0])
    status, _, complaint = run(*command, out)
    assert (status, "changed" in complaint) == (2, True)


@pytest.mark.parametrize("pattern", ["brains/*", "brains/*/{Ex_488,Ex_561}"])
def test_a_job_file_takes_each_specimen_as_one_image(tmp_path, run, pattern):
    for n, brain in enumerate(("left", "right")):
        write(tmp_path / "brains" / brain, "{c}/{z}.tif", ("Ex_488", "Ex_561"), VALUES + n)
    (tmp_path / "job.toml").write_text(
        f'version = 1\ninputs = ["{pattern}"]\n[[steps]]\nrun = "convert"\n'
        'out = "out/{name}.zarr"\n'
    )
    assert run("run", tmp_path / "job.toml")[0] == 0
    np.testing.assert_array_equal(sd.open_image(tmp_path / "out/right.zarr"), VALUES + 1)


def test_metamorphs_wavelengths_are_channels(tmp_path):
    for n in (1, 2):
        tifffile.imwrite(tmp_path / f"cells_w{n}.tif", np.full((4, 6), n, "u1"))
    image = sd.open_image(tmp_path)
    assert (image.dims, image.values[:, 0, 0].tolist()) == (("c", "y", "x"), [1, 2])
