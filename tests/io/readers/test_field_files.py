"""Files that microscopes and other software wrote, against their README and their own libraries.

The drawings and traces among them are tested in tests/io/labels.
"""

import re

import h5py
import numpy as np
import pytest
import tifffile
import zarr

import sepdask as sd
from sepdask.cluster.connect import connect
from sepdask.io.image.opening import as_image
from sepdask.io.labels.ilastik import open_project
from sepdask.io.readers.locations import list_images

pytestmark = pytest.mark.filterwarnings("ignore:Found an empty list of filters")
library = pytest.importorskip


def dataset(path):
    found = []
    with h5py.File(path) as file:
        file.visititems(lambda _, node: found.append(node[...]) if hasattr(node, "dims") else None)
    return max(found, key=np.size)


def views(path):
    with h5py.File(path.with_suffix(".h5")) as file:
        frames = [file[key] for key in file if key.startswith("t")]
        return np.array([[t[s]["0/cells"][...] for s in t] for t in frames]).astype("u2")


def imaris(path, shape):
    with h5py.File(path / "image.ims" if path.is_dir() else path) as file:
        frames = file["DataSet/ResolutionLevel 0"].values()
        return np.array([t["Channel 0/Data"][*map(slice, shape)] for t in frames])


def finest(path):
    group = zarr.open_group(path, mode="r")
    return group[group.attrs.get("ome", group.attrs)["multiscales"][0]["datasets"][0]["path"]][...]


def tensorstore(driver, path):
    spec = {"driver": driver, "kvstore": f"file://{path}/"}
    return library("tensorstore").open(spec).result().read().result().T


def czi(path):
    with library("pylibCZIrw.czi").open_czi(str(path)) as file:
        return np.array([file.read(plane={"C": c}).transpose(2, 0, 1)[::-1] for c in range(7)])


def nifti(path):
    return np.asarray(library("nibabel").load(path).dataobj).T


def nrrd(path):
    return library("nrrd").read(str(path), index_order="C")[0]


def pages(folder, pattern):
    return np.array([tifffile.imread(file, key=0) for file in sorted(folder.glob(pattern))])


def bruker(path):
    channels = [pages(path.parent, f"*Cycle0000{int(path.name) + 1}_Ch{c}*") for c in (1, 2)]
    return np.stack(channels, 1)


def ndtiff(path):
    return tifffile.imread(next(path.glob("*Stack.tif")))


TIFF = tifffile.imread
POSITIONS = "micromanager/181003_multi_pos_time_course_1_MMStack.ome.tif"
LIF = "lif/LeicaLASX_wavelength-sweep_example.lif"

# The axes that are longer than 1, the voxel size in micrometres, the sum, and the library's pixels.
IMAGES = {
    "bdv/FakeTracksBDV.h5": ("t50 y128 x128", None, 4237413173, views),
    "bdv/FakeTracksBDV.xml": ("t50 y128 x128", None, 4237413173, views),
    "bdv/export.h5": ("t2 c2 z2 y2 x2", None, 528, views),
    "bdv/export.xml": ("t2 c2 z2 y2 x2", None, 528, views),
    "bruker/multi_image_node/0": ("t4 c2 y128 x128", [4.05296] * 2, 1986090, bruker),
    "bruker/multi_image_node/1": ("t4 c2 y128 x128", [4.05296] * 2, 1971607, bruker),
    "bruker/multi_image_node/2": ("t4 c2 y128 x128", [4.05296] * 2, 1969916, bruker),
    "czi/RGB-multichannel.czi": ("c21 y81 x147", [2.95849] * 2, 18277837, czi),
    "hdf5/example-volume.h5": (
        "t10 c2 z3 y64 x64",
        [1, 0.292588, 0.293865],
        638591,
        lambda p: np.moveaxis(dataset(p), -1, 1),
    ),
    "ilastik/5t2d1c.h5": ("t5 y33 x77", None, 2387905, dataset),
    "ilastik/mitocheck_small_2D+t.h5": (
        "t9 y105 x99",
        None,
        3103540805,
        lambda p: dataset(p).swapaxes(1, 2),
    ),
    "ilastik/probabilities-from-ilastik.h5": (
        "c2 y250 x250",
        None,
        15886522,
        lambda p: np.moveaxis(dataset(p), -1, 0),
    ),
    "imaris/Minimal_IMS_File.ims": (
        "y128 x128",
        [0.0546875] * 2,
        1439095,
        lambda p: imaris(p, (1, 128, 128)),
    ),
    "imaris/nc1-nt3-imaris": (
        "t3 z27 y226 x186",
        [10, 1, 1],
        743679248,
        lambda p: imaris(p, (27, 226, 186)),
    ),
    "labkit/blobs_segmentation.tif": ("y254 x256", None, 24969, TIFF),
    "labkit/leaf.tif": ("c3 y446 x507", None, 118005923, lambda p: np.moveaxis(TIFF(p), -1, 0)),
    f"{LIF}/0": (
        "c20 y64 x64",
        [0.104814] * 2,
        547248,
        lambda p: library("liffile").imread(p.parent, 0),
    ),
    f"{LIF}/1": (
        "c15 y64 x64",
        [0.104814] * 2,
        1485476,
        lambda p: library("liffile").imread(p.parent, 1),
    ),
    f"{LIF}/2": (
        "t2 c10 z11 y64 x64",
        [0.500203, 0.104814, 0.104814],
        4846106,
        lambda p: library("liffile").imread(p.parent, 2),
    ),
    "lsm/test.lsm": ("y512 x512", [0.691888] * 2, 601635108, TIFF),
    f"{POSITIONS}/0": ("t10 y256 x256", [5.2304] * 2, 6981244029, lambda p: TIFF(p.parent)[:, 0]),
    f"{POSITIONS}/1": ("t10 y256 x256", [5.2304] * 2, 6320278414, lambda p: TIFF(p.parent)[:, 1]),
    "micromanager/ndtiffv3.0_test": ("t5 c2 y32 x32", [1, 1], 33548160, ndtiff),
    "mrc/EMD-3197.map": (
        "z20 y20 x20",
        [11.4e-4] * 3,
        6268.8963,
        lambda p: library("mrcfile").read(p),
    ),
    "n5/n5_viewer_multiscale_modern": (
        "y20 x10",
        [20, 0.01],
        0,
        lambda p: tensorstore("n5", p / "s0"),
    ),
    "nd2/cluster.nd2": (
        "t3 c2 z10 y31 x38",
        [0.5, 0.167809, 0.167809],
        4832891,
        lambda p: library("nd2").imread(p).swapaxes(1, 2),
    ),
    "nifti/anatomical.nii": ("z25 y41 x33", [2000] * 3, 284166082, nifti),
    "nifti/example_nifti2.nii.gz": ("t2 z12 y20 x32", [2200, 2000, 2000], 6926802, nifti),
    "nrrd/BallBinary30x30x30_gz.nrrd": ("z30 y30 x30", None, 3682296, nrrd),
    "nrrd/JFRC2-444_mask.nrrd": ("z34 y80 x159", [3.9887, 3.9814, 4.0064], 33414945, nrrd),
    "ometiff/companion": ("z5 y24 x18", None, 314466, lambda p: pages(p, "*.tiff")),
    "ometiff/master": ("z5 y24 x18", None, 314466, lambda p: pages(p, "*.tiff")),
    "omezarr/blobs.ome.zarr": ("y254 x256", None, 6714936, finest),
    "omezarr/scale.zarr": ("z27 y226 x186", [4, 3, 2], 40784917, finest),
    "omezarr/simple_0.4": ("y10 x10", [0.004, 0.03], 4950, finest),
    "omezarr/simple_0.5": ("y10 x10", [0.004, 0.03], 4950, finest),
    "precomputed/color": (
        "c3 z24 y24 x24",
        [0.001] * 3,
        5287680,
        lambda p: tensorstore("neuroglancer_precomputed", p),
    ),
    "qupath/cells-2z.ome.tif": ("z2 y131 x93", [1, 0.25, 0.25], 5216084, TIFF),
    "qupath/cells-gray16.tif": ("y131 x93", [0.25] * 2, 668768227, TIFF),
    "scanimage/Blank-IPA_1s_16r_032.tif": ("t30 y64 x64", None, 5767841, TIFF),
    "tiff/pix_res/3d_c.tif": (
        "c3 z5 y16 x16",
        [13e4, 0.011, 2],
        74392,
        lambda p: TIFF(p).swapaxes(0, 1),
    ),
}


@pytest.fixture
def field(data):
    return data / "formats_field"


@pytest.fixture(scope="module")
def client():
    with connect() as client:
        yield client


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_opens_and_converts(field, tmp_path, client, name):
    sizes, spacing, total, read = IMAGES[name]
    expected = read(field / name)
    sd.convert(field / name, tmp_path / "out.zarr", client=client)
    for path in (field / name, tmp_path / "out.zarr"):
        image = sd.open_image(path).squeeze().load(scheduler="synchronous")
        assert " ".join(f"{axis}{n}" for axis, n in image.sizes.items()) == sizes
        assert as_image(path).voxel_size == (spacing and pytest.approx(spacing, rel=1e-4))
        assert image.values.sum(dtype="f8") == pytest.approx(total, abs=1e-3)
        np.testing.assert_array_equal(image, expected.reshape(image.shape))
        assert image.dtype.name == expected.dtype.name


def test_the_tiles_of_a_stitched_ndtiff(field):
    tiles = [
        sd.open_image(p).squeeze() for p in list_images(str(field / "micromanager/Full resolution"))
    ]
    assert [tile.shape for tile in tiles] == [(32, 32)] * 2  # of a grid of 2 by 2
    assert sum(tile.values.sum(dtype="u8") for tile in tiles) == 6709632


def test_the_other_tiffs_with_pixel_sizes(field):
    paths = list((field / "tiff/pix_res").glob("*.tif"))
    assert len(paths) == 10
    for path in paths:
        image = sd.open_image(path)
        with tifffile.TiffFile(path) as file:
            expected, axes = file.asarray(), as_image(path).stored_axes
        np.testing.assert_array_equal(image.transpose(*axes).squeeze(), expected, str(path))


def test_ilastik_strokes_on_an_image_stored_as_txyzc(field):
    image = as_image(field / "ilastik/mitocheck_small_2D+t.h5")
    [crops] = open_project(field / "ilastik/mitocheckPixelClassification.ilp", [image])
    values = np.concatenate([sd.open_image(crop.source).values.ravel() for crop in crops])
    assert np.bincount(values)[1:].tolist() == [74, 39]


def test_a_description_without_its_pixels_is_refused(field):
    with pytest.raises(sd.InputError, match=r"bdv\.n5\.s3.*prospr"):
        as_image(field / "bdv/prospr-myosin-n5.xml")


def test_no_image_of_the_readme_is_left_out(field):
    names = re.findall(r"^\| `([^`]+)`", (field / "README.md").read_text("utf-8"), re.MULTILINE)
    images = [name for name in names if not re.search(r"\.(ilp|labeling|geojson|roi|swc)", name)]
    untested = {name for name in images if not any(key.startswith(name) for key in IMAGES)}
    assert untested == {"bdv/prospr-myosin-n5.xml", "micromanager/Full resolution"}
    for name in ("bruker/multi_image_node", LIF, POSITIONS):
        assert list_images(str(field / name)) == [str(field / key) for key in IMAGES if name in key]
