"""TIFF as ImageJ, OME's writers and microscopes save it, whole or not."""

import logging
import re

import numpy as np
import pytest
import tifffile
import xarray as xr

import sepdask as sd
from sepdask.cli import main
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image

VALUES = np.random.default_rng(0).integers(1, 4000, (12, 10, 14), dtype=np.uint16)
TZC = VALUES.reshape(3, 2, 2, 10, 14)


def write_pages(path, pages, description=None, **options):
    with tifffile.TiffWriter(path, ome=False) as file:
        for number, page in enumerate(pages):
            text = None if number else description
            file.write(page, description=text, metadata=None, contiguous=False, **options)
    return path


def remedy(path, match):
    """Follow the refusal's advice, which ends in a path."""
    with pytest.raises(sd.InputError, match=match) as refusal:
        sd.open_image(path)
    return sd.open_image(re.search(r" (?:with|as in) (\S+?)[.;](\s|$)", str(refusal.value))[1])


def step(image, axis):
    return pytest.approx(float(image[axis][1] - image[axis][0])), image[axis].attrs.get("units")


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("ome", "axes"),
    [(False, "TRYX"), (False, "TPYX"), (False, "TMYX"), (True, "TRYX"), (True, "ZAYX")],
)
def test_positions_are_separate_images(tmp_path, ome, axes, compression):
    values, path = VALUES.reshape(6, 2, 10, 14), tmp_path / "a.tif"
    tifffile.imwrite(path, values, ome=ome, metadata={"axes": axes}, compression=compression)
    np.testing.assert_array_equal(remedy(path, "holds"), values[:, 0])
    second = sd.open_image(path / "1")
    assert second.dims[0] == axes[0].lower()
    np.testing.assert_array_equal(second, values[:, 1])
    with pytest.raises(sd.InputError, match="numbered from 0 to 1"):
        sd.open_image(path / "2")


@pytest.mark.parametrize("axes", ["EYX", "HYX", "YXH"])
def test_wavelengths_and_lifetimes_are_channels(tmp_path, axes):
    values = np.moveaxis(VALUES, 0, axes.index(axes.strip("YX")))
    tifffile.imwrite(tmp_path / "a.tif", values, metadata={"axes": axes})
    image = sd.open_image(tmp_path / "a.tif")
    assert image.dims == ("c", "y", "x")
    np.testing.assert_array_equal(image, VALUES)


def test_colour_samples_beside_channels_are_not_depth(tmp_path):
    values = np.moveaxis(VALUES.reshape(4, 3, 10, 14), 1, -1)
    tifffile.imwrite(tmp_path / "a.ome.tif", values, photometric="rgb", metadata={"axes": "CYXS"})
    image = sd.open_image(tmp_path / "a.ome.tif")
    assert image.dims == ("c", "y", "x")
    np.testing.assert_array_equal(image, VALUES)


WRITERS = {
    "imagej": {"imagej": True},
    "imagej, one header": {"imagej": True, "truncate": True},
    "imagej, compressed": {"imagej": True, "compression": "zlib"},
    "shaped": {},
    "shaped, compressed": {"compression": "zlib", "bigtiff": True},
    "ome": {"ome": True},
    "ome, tiled": {"ome": True, "tile": (16, 16)},
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_cut_anywhere_is_refused_and_its_remedy_gives_only_true_planes(tmp_path, writer):
    tifffile.imwrite(tmp_path / "a.tif", TZC, metadata={"axes": "TZCYX"}, **WRITERS[writer])
    content, followed = (tmp_path / "a.tif").read_bytes(), 0
    logging.disable()  # as many users do, to silence tifffile
    try:
        for length in range(20, len(content) - 40, len(content) // 17):
            (path := tmp_path / f"{length}.tif").write_bytes(content[:length])
            with pytest.raises(sd.InputError, match="damaged") as refusal:
                as_image(path)
            if advice := re.search(r"with (\S+)\.$", str(refusal.value)):
                if advice[1].endswith("pages") and length < 1000:
                    continue  # not even the first page is whole
                pixels = as_image(advice[1]).stored.pixels
                found = pixels.read(Region.whole(pixels.shape)).reshape(-1, 10, 14)
                np.testing.assert_array_equal(found, VALUES[: len(found)])
                followed += 1
    finally:
        logging.disable(logging.NOTSET)
    assert followed > 10


@pytest.mark.parametrize(
    ("written", "kept"), [(11, np.s_[:2]), (3, np.s_[0, 0]), (1, np.s_[0, 0, 0])]
)
def test_an_acquisition_that_stopped_early(tmp_path, written, kept):
    text = "ImageJ=1.54\nimages=12\nchannels=2\nslices=2\nframes=3\n"
    image = remedy(write_pages(tmp_path / "a.tif", VALUES[:written], text), "planes are missing")
    np.testing.assert_array_equal(image, TZC.swapaxes(1, 2)[kept] if written > 3 else TZC[kept])


def test_a_partial_image_is_read_by_a_job(tmp_path):
    write_pages(tmp_path / "a.tif", VALUES[:7], "ImageJ=1.54\nimages=12\nslices=12\n")
    (tmp_path / "job.toml").write_text(
        'version = 1\ninputs = ["*.tif/partial"]\n[[steps]]\nrun = "convert"\nout = "{name}.zarr"\n'
    )
    with pytest.raises(SystemExit) as status:
        main(["run", str(tmp_path / "job.toml")])
    assert not status.value.code
    np.testing.assert_array_equal(sd.open_image(tmp_path / "a.zarr"), VALUES[:7])


def ome_xml(planes, uuid="", **sizes):
    sizes = {"SizeZ": 1, "SizeC": 1, "SizeT": 1, "SizeX": 14, "SizeY": 10} | sizes
    fields = " ".join(f'{key}="{value}"' for key, value in sizes.items())
    images = "".join(
        f'<Image><Pixels DimensionOrder="XYZCT" {fields}>{each}</Pixels></Image>'
        for each in ([planes] if isinstance(planes, str) else planes)
    )
    return (
        f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/x" {uuid}>{images}</OME>'
    )


@pytest.mark.parametrize(
    ("description", "is_refused"),
    [
        ("ImageJ=1.54\nimages=4\nslices=4\n", False),
        ("ImageJ=1.54\n", False),
        ('{"shape": [5, 10, 14]}', False),
        ('{"shape": [12, 99, 99]}', False),
        ("ImageJ=1.54\nimages=4\nchannels=2\nslices=2\n", True),
        ('{"shape": [2, 2, 10, 14], "axes": "TZYX"}', True),
        (ome_xml("<TiffData/>", SizeZ=4), True),
        (ome_xml('<TiffData IFD="0" PlaneCount="4"/>', SizeZ=4), True),
    ],
)
def test_pages_beyond_the_declared_count_are_never_dropped(tmp_path, description, is_refused):
    path = write_pages(tmp_path / "a.tif", VALUES, description)
    image = remedy(path, "12 pages") if is_refused else sd.open_image(path)
    np.testing.assert_array_equal(image, VALUES)


def test_ome_xml_that_lists_no_pages_still_names_the_axes(tmp_path):
    image = sd.open_image(write_pages(tmp_path / "a.tif", VALUES, ome_xml("", SizeC=2, SizeT=6)))
    np.testing.assert_array_equal(image.transpose(*"tcyx"), VALUES.reshape(6, 2, 10, 14))


def test_a_page_of_another_type_is_not_read_like_the_first(tmp_path):
    pages = [page.astype("i2") if number == 3 else page for number, page in enumerate(VALUES)]
    with pytest.raises(sd.InputError, match="holds"):
        sd.open_image(write_pages(tmp_path / "a.tif", pages))


def write_set(folder, holder):
    """Two channels of six slices, a file for each. Only ``holder`` describes them."""
    names = [f"s_C{c}_Z{z}.ome.tif" for c in range(2) for z in range(6)]
    links = "".join(
        f'<TiffData FirstC="{i // 6}" FirstZ="{i % 6}" IFD="0">'
        f'<UUID FileName="{n}">u</UUID></TiffData>'
        for i, n in enumerate(names)
    )
    channels = '<Channel Name="dapi"/><Channel Name="gfp"/>'
    xml = ome_xml(channels + links, 'UUID="u"', SizeC=2, SizeZ=6, PhysicalSizeZ=4)
    pointer = f'<OME xmlns="x"><BinaryOnly MetadataFile="{holder}"/></OME>'
    for name, plane in zip(names, VALUES, strict=True):
        text = xml if holder in (name, "all") else pointer if holder else None
        write_pages(folder / name, [plane], xml if not holder and name == names[0] else text)
    if holder.endswith(".ome"):
        (folder / holder).write_text(xml)


@pytest.mark.parametrize("holder", ["all", "s_C0_Z0.ome.tif", "s.companion.ome", ""])
def test_an_ome_tiff_of_many_files(tmp_path, holder):
    write_set(tmp_path, holder)
    values = VALUES.reshape(2, 6, 10, 14)
    for place in (tmp_path, tmp_path / "s_C1_Z3.ome.tif", tmp_path / "*.tif"):
        np.testing.assert_array_equal(sd.open_image(place), values)
    np.testing.assert_array_equal(sd.open_image(tmp_path / "*_C1_*"), values[1])
    assert as_image(tmp_path / "*_C1_*").channel_names == ("gfp",)
    thinned = sd.open_image(tmp_path / "*_C1_Z[135].ome.tif")
    np.testing.assert_array_equal(thinned, values[1, 1::2])
    assert thinned.z.values.tolist() == [4, 12, 20]
    (tmp_path / "s_C1_Z5.ome.tif").write_bytes(b"")
    np.testing.assert_array_equal(remedy(tmp_path, "Z5.ome.tif is cut short"), values[:, :5])
    (tmp_path / "s_C1_Z4.ome.tif").unlink()
    np.testing.assert_array_equal(remedy(tmp_path, "Z4.ome.tif is missing"), values[:, :4])
    np.testing.assert_array_equal(remedy(tmp_path / "*_C1_*", "is missing"), values[1, :4])
    np.testing.assert_array_equal(sd.open_image(tmp_path / "*_C0_*"), values[0])


def test_a_file_without_its_companion(tmp_path):
    write_set(tmp_path, "s.companion.ome")
    (tmp_path / "s.companion.ome").unlink()
    np.testing.assert_array_equal(remedy(tmp_path / "s_C0_Z2.ome.tif", "companion"), VALUES[2])


def test_each_image_has_its_own_number_and_spacing(tmp_path):
    links = ['<TiffData IFD="0"><UUID FileName="lost.tif"/></TiffData>', "<TiffData/>"]
    xml = ome_xml(["", *links], PhysicalSizeX=7).replace('"7"', '"3"', 2)
    path = write_pages(
        tmp_path / "a.tif",
        VALUES[:1],
        xml.replace("<TiffData/>", '<TiffData><UUID FileName="a.tif"/></TiffData>'),
    )
    assert (
        step(sd.open_image(path), "x") == step(sd.open_image(path / "1"), "x") == (7, "micrometer")
    )
    with pytest.raises(sd.InputError, match=r"lost\.tif is missing"):
        sd.open_image(path / "0")


@pytest.mark.parametrize(
    ("symbol", "micrometres"),
    [
        ("Å", 1e-4),
        ("pm", 1e-6),
        ("Mm", 1e12),
        ("dm", 1e5),
        ("dam", 1e7),
        ("thou", 25.4),
        ("in", 25400),
    ],
)
def test_ome_units(tmp_path, symbol, micrometres):
    sizes = {f"PhysicalSize{a}{k}": v for a in "YX" for k, v in [("", 2), ("Unit", symbol)]}
    tifffile.imwrite(tmp_path / "a.ome.tif", VALUES[0], metadata=sizes)
    assert as_image(tmp_path / "a.ome.tif").voxel_size == pytest.approx([2 * micrometres] * 2)


@pytest.mark.parametrize(
    ("fields", "per_unit", "tag", "size"),
    [
        ("ImageJ=1\nunit=\\u03BCm", 4, "none", 0.25),
        ("ImageJ=1\nunit=\\u00C5", 4, "none", 0.25e-4),
        ("ImageJ=1\nunit=um", 20000, "centimeter", 0.5),
        ("ImageJ=1\nunit=cm", 20000, "centimeter", 0.5),
        ("ImageJ=1\nunit=null", 10000, "centimeter", None),
        ("SCIFIO=1\naxes=X,Y\nscales=0.3,0.3\nunits=um,um\nunit=um", 10000, "centimeter", 0.3),
    ],
)
def test_imagej_units(tmp_path, fields, per_unit, tag, size):
    options = {"resolution": (per_unit, per_unit), "resolutionunit": tag}
    path = write_pages(tmp_path / "a.tif", VALUES[:1], fields, **options)
    assert as_image(path).voxel_size == (size and pytest.approx((size, size)))


@pytest.mark.parametrize(("c0", "c1", "dtype"), [(-32768.0, 1.0, "i2"), (-10.0, 0.5, "f4")])
def test_imagej_calibrates_values(tmp_path, c0, c1, dtype):
    tifffile.imwrite(
        tmp_path / "a.tif",
        VALUES,
        imagej=True,
        metadata={"axes": "ZYX", "cf": 0, "c0": c0, "c1": c1},
    )
    image = sd.open_image(tmp_path / "a.tif")
    assert image.dtype == dtype
    np.testing.assert_array_equal(image, c0 + c1 * VALUES)


@pytest.mark.parametrize(
    ("settings", "dims", "expected"),
    [
        (
            "state.acq.numberOfFrames=6;state.acq.numberOfChannelsSave=2",
            "tcyx",
            VALUES.reshape(6, 2, 10, 14),
        ),
        (
            "state.acq.numberOfZSlices=12;state.acq.numberOfFrames=4;state.acq.numAvgFramesSave=4",
            "zyx",
            VALUES,
        ),
        ("SI.hStackManager.numSlices = 4;SI.hStackManager.enable = false", "tyx", VALUES),
        (
            "SI.hStackManager.numSlices = 4;SI.hStackManager.framesPerSlice = 3",
            "tzyx",
            VALUES.reshape(4, 3, 10, 14).swapaxes(0, 1),
        ),
        (
            "SI.hChannels.channelSave = [1 2];"
            "SI.hFastZ.enable = true;SI.hStackManager.numSlices = 2;"
            "SI.hFastZ.discardFlybackFrames = true;SI.hFastZ.numDiscardFlybackFrames = 1;"
            "SI.hStackManager.framesPerSlice = Inf",
            "tczyx",
            VALUES.reshape(2, 3, 2, 10, 14)[:, :2].swapaxes(1, 2),
        ),
    ],
)
def test_scanimage(tmp_path, settings, dims, expected):
    text = settings.replace(";", "\r")
    options = {"software": text} if text.startswith("SI.") else {}
    image = sd.open_image(
        write_pages(tmp_path / "a.tif", VALUES, None if options else text, **options)
    )
    assert "".join(image.dims) == dims
    np.testing.assert_array_equal(image, expected)


@pytest.mark.parametrize("units", [{}, {"units": "um"}])
def test_an_exported_tiff_reads_back(tmp_path, units):
    steps = zip("zyx", VALUES.shape, (3, 0.5, 0.25), (-6, 10, 0), strict=True)
    image = xr.DataArray(VALUES, {a: (a, at + d * np.arange(n), units) for a, n, d, at in steps})
    sd.convert(image, tmp_path / "a.ome.tif")
    xr.testing.assert_equal(sd.open_image(tmp_path / "a.ome.tif"), image)


def test_real_files_read_as_tifffile_reads_them(data):
    paths = [p for p in data.glob("formats*/**/*") if p.suffix in (".tif", ".tiff", ".lsm")]
    compared = 0
    for path in paths:
        with tifffile.TiffFile(path) as file:
            if "BinaryOnly" in (file.ome_metadata or ""):
                continue  # tifffile reads the one plane
            images = [s for s in file.series if not s.keyframe.is_reduced]
            expected = []
            for series in images:
                outer = [i for i, letter in enumerate(series.axes) if letter in "RJK"]
                values = np.moveaxis(series.asarray(), outer, range(len(outer)))
                parts = values.reshape(-1, *values.shape[len(outer) :])
                expected += [part for part in parts if len(parts) == 1 or part.any()]
        for number, values in enumerate(expected):
            pixels = as_image(path / str(number)).stored.pixels
            np.testing.assert_array_equal(pixels.read(Region.whole(pixels.shape)), values)
            compared += 1
    assert compared > 30


@pytest.mark.parametrize(
    ("name", "dims", "pixel", "total"),
    [
        ("bruker/multi_image_node/2", "tcyx", 4.05296, 1969916),
        (
            "bruker/multi_image_node/TSeries-camp-005_Cycle00002_Ch2_000003.ome.tif/1",
            "tcyx",
            4.05296,
            1971607,
        ),
        ("lsm/test.lsm", "yx", 0.691888, 601635108),
        (
            "micromanager/181003_multi_pos_time_course_1_MMStack.ome.tif/0",
            "tyx",
            5.2304,
            6981244029,
        ),
        ("micromanager/ndtiffv3.0_test", "tcyx", 1, 33548160),
        ("micromanager/Full resolution/1", "yx", 1, 3354816),
        ("ometiff/companion/multifile-Z3.ome.tiff", "zyx", None, 314466),
        ("ometiff/master/multifile-Z3.ome.tiff", "zyx", None, 314466),
        ("labkit/blobs_segmentation.tif", "yx", None, 24969),
        ("scanimage/Blank-IPA_1s_16r_032.tif", "tyx", None, 5767841),
        ("tiff/pix_res/3d_c.tif", "czyx", 2, 74392),
    ],
)
def test_files_from_microscopes(data, name, dims, pixel, total):
    image = as_image(data / "formats_field" / name)
    assert (image.axes, sd.open_image(image).values.sum(dtype="u8")) == (dims, total)
    assert (image.voxel_size and image.voxel_size[-1]) == (pixel and pytest.approx(pixel))


def test_a_plain_stack_that_is_cut_short(tmp_path):
    path = write_pages(tmp_path / "a.tif", VALUES)
    with tifffile.TiffFile(path) as file:
        eighth = file.pages[7].offset
    content = path.read_bytes()
    for length in (eighth, eighth + 30, eighth + 300):
        path.write_bytes(content[:length])
        np.testing.assert_array_equal(remedy(path, "damaged"), VALUES[:7])


def test_micro_manager_files_that_are_cut_short(data, tmp_path):
    folder = data / "formats_field/micromanager"
    whole = next(folder.glob("*MMStack*"))
    (path := tmp_path / whole.name).write_bytes(whole.read_bytes()[:2_300_000])
    np.testing.assert_array_equal(remedy(path / "1", "cut short"), sd.open_image(whole / "1")[:5])
    whole = next(folder.glob("ndtiff*/*.tif"))
    (path := tmp_path / whole.name).write_bytes(whole.read_bytes()[:40000])
    assert remedy(path, r"NDTiff\.index").shape == (7, 32, 32)
    (tmp_path / "NDTiff.index").write_bytes((whole.parent / "NDTiff.index").read_bytes())
    np.testing.assert_array_equal(remedy(path, "are missing"), sd.open_image(whole)[:3])
