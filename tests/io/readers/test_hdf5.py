import json
import pickle

import h5py
import numpy as np
import pytest

import sepdask as sd
from sepdask.cli import main
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image

VALUES = np.random.default_rng(0).integers(0, 2**16, (2, 2, 6, 10, 12), np.uint16)


def test_datasets_are_listed_and_picked(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset(
            "in/raw", data=VALUES[0, 0].astype(">u2"), chunks=(2, 4, 4), compression=4
        )
        file["in/raw"].attrs["element_size_um"] = np.float32([2, 0.3, 0.3])
        file["times"] = np.arange(4)
    source = pickle.loads(pickle.dumps(as_image(path)))
    box = Region((1, 2, 3), (4, 9, 7))
    np.testing.assert_array_equal(source.read(box)[0], VALUES[0, 0][box.slices])
    assert (source.spatial_chunks, source.voxel_size) == ((2, 4, 4), (2, 0.3, 0.3))
    with h5py.File(path, "a") as file:
        file["other"] = VALUES[1, 1]
    with pytest.raises(sd.InputError, match="has changed"):
        source.read(box)
    with pytest.raises(sd.InputError, match=r"in/raw, other.*a\.h5/in/raw"):
        as_image(path)
    with pytest.raises(FileNotFoundError, match="in/raw, other"):
        as_image(path / "row")
    with h5py.File(path):  # as in a notebook
        np.testing.assert_array_equal(sd.open_image(path / "other"), VALUES[1, 1])


@pytest.mark.parametrize("order", ["tczyx", "txyzc", "zcxty"])
def test_axistags(tmp_path, order):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = VALUES.transpose(["tczyx".index(axis) for axis in order])
        file["data"].attrs["axistags"] = json.dumps({"axes": [{"key": axis} for axis in order]})
    np.testing.assert_array_equal(sd.open_image(tmp_path / "a.h5"), VALUES)


def test_damage_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        layout = h5py.VirtualLayout((4, 5), "u2")
        layout[:] = h5py.VirtualSource("lost.h5", "data", (4, 5))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("rare", (4, 5), "u2", compression=40000, allow_unknown_filter=True)
    with pytest.raises(sd.InputError, match=r"lost\.h5 is missing"):
        as_image(tmp_path / "a.h5/virtual")
    with pytest.raises(sd.InputError, match="hdf5plugin"):
        as_image(tmp_path / "a.h5/rare")
    (tmp_path / "a.h5").write_bytes((tmp_path / "a.h5").read_bytes()[:-50])
    with pytest.raises(sd.InputError, match="damaged"):
        as_image(tmp_path / "a.h5")


def test_imaris(tmp_path):
    def describe(group, **fields):
        for name, value in fields.items():
            group.attrs[name] = np.frombuffer(str(value).encode(), "S1")

    with h5py.File(tmp_path / "a.ims", "w") as file:
        for level, t, c in np.ndindex(2, 2, 2):
            data = VALUES[t, c, :, :: level + 1, :: level + 1]
            group = file.create_group(f"DataSet/ResolutionLevel {level}/TimePoint {t}/Channel {c}")
            group.create_dataset("Data", data=np.pad(data, (0, 3)), chunks=(4, 4, 4))
            describe(group, **{f"ImageSize{a}": n for a, n in zip("ZYX", data.shape, strict=True)})
        image = file.create_group("DataSetInfo/Image")
        describe(
            image, ExtMin0=10, ExtMax0=16, ExtMin1=0, ExtMax1=5, ExtMin2=-6, ExtMax2=6, Unit="um"
        )
        for c, name in enumerate(["DAPI", "GFP"]):
            describe(file.create_group(f"DataSetInfo/Channel {c}"), Name=name)
    np.testing.assert_array_equal(sd.open_image(tmp_path / "a.ims"), VALUES)
    np.testing.assert_array_equal(sd.open_image(tmp_path / "a.ims", level=1), VALUES[..., ::2, ::2])
    coarse = as_image(tmp_path / "a.ims", level=1)
    assert (coarse.voxel_size, coarse.channel_names) == ((2, 1, 1), ("DAPI", "GFP"))
    assert coarse.origin == {"z": -5, "y": 0.5, "x": 10.5}
    with pytest.raises(sd.InputError, match=r"no level 2.*0, 1"):
        as_image(tmp_path / "a.ims", level=2)


def write_views(folder, tiles, affine="1 0 0 20 0 1 0 0 0 0 4 8", size="0.5 0.5 2", more=""):
    with h5py.File(folder / "a.h5", "w") as file:
        for s in range(2):
            file[f"s{s:02}/resolutions"] = [[1.0, 1, 1], [2, 2, 1]]
        for level, t, s in np.ndindex(2, 2, 2):
            data = VALUES[t, s, :, :: level + 1, :: level + 1]
            file[f"t{t:05}/s{s:02}/{level}/cells"] = data.astype(np.int16)
    setups = "".join(
        f"<ViewSetup><id>{s}</id><name>view {s}</name><size>12 10 6</size><voxelSize>"
        f"<unit>µm</unit><size>{size}</size></voxelSize>"
        f"<attributes><channel>{s}</channel><tile>{tile}</tile></attributes></ViewSetup>"
        for s, tile in enumerate(tiles)
    )
    registrations = "".join(
        f'<ViewRegistration timepoint="0" setup="{s}"><ViewTransform type="affine">'
        f"<affine>{affine}</affine></ViewTransform></ViewRegistration>"
        for s in range(2)
    )
    (folder / "a.xml").write_text(
        '<?xml version="1.0" encoding="UTF-8"?><SpimData><SequenceDescription>'
        '<ImageLoader format="bdv.hdf5"><hdf5 type="relative">a.h5</hdf5></ImageLoader>'
        f"<ViewSetups>{setups}</ViewSetups></SequenceDescription>"
        f"<ViewRegistrations>{registrations}{more}</ViewRegistrations></SpimData>",
        "utf-8",
    )


@pytest.mark.parametrize("name", ["a.xml", "a.h5"])
def test_big_data_viewer(tmp_path, name):
    write_views(tmp_path, tiles=(0, 0))
    np.testing.assert_array_equal(sd.open_image(tmp_path / name), VALUES)
    coarse = as_image(tmp_path / name, level=1)
    assert (coarse.voxel_size, coarse.channel_names) == ((2, 1, 1), ("view 0", "view 1"))
    assert coarse.origin == {"z": 4, "y": 0.25, "x": 10.25}
    write_views(tmp_path, tiles=(0, 1))
    with pytest.raises(sd.InputError, match="s00, s01"):
        as_image(tmp_path / name)
    np.testing.assert_array_equal(sd.open_image(tmp_path / name / "s01"), VALUES[:, 1:])
    np.testing.assert_array_equal(sd.open_image(tmp_path / name / "1"), VALUES[:, 1:])


@pytest.mark.parametrize(
    ("size", "affine", "spacing", "left"),
    [
        ("0.5 0.5 2", "1 0 0 20 0 1 0 0 0 0 1 0", (2, 0.5, 0.5), 10),  # only the size is given
        ("1 1 1", "0.4 0 0 20 0 0.4 0 0 0 0 3 0", (3, 0.4, 0.4), 20),  # only the registration is
        ("0.5 0.5 2", "0.5 0 0 20 0 0.5 0 0 0 0 2 0", (2, 0.5, 0.5), 20),  # both, in micrometres
        ("0.5 0.5 2", "1 0 0 20 0 1 0 0 0 0 6 0", (3, 0.5, 0.5), 10),  # z corrected afterwards
        ("0.5 0.5 2", "0 0 4 20 0 1 0 0 -1 0 0 0", (2, 0.5, 0.5), 0),  # another angle
    ],
)
def test_registrations(tmp_path, size, affine, spacing, left):
    write_views(tmp_path, (0, 0), affine, size)
    image = as_image(tmp_path / "a.xml")
    assert (image.voxel_size, image.origin["x"]) == (spacing, pytest.approx(left))


def test_time_points_that_move_or_are_lost(tmp_path):
    later = '<ViewRegistration timepoint="{}" setup="0"><affine>{}</affine></ViewRegistration>'
    write_views(tmp_path, (0, 0), more=later.format(1, "1 0 0 25 0 1 0 0 0 0 4 8"))
    with pytest.warns(sd.SepdaskWarning, match="registers its time points differently"):
        assert as_image(tmp_path / "a.xml").origin["x"] == 10
    write_views(tmp_path, (0, 0), more=later.format(2, "1 0 0 20 0 1 0 0 0 0 4 8"))
    with pytest.raises(sd.InputError, match="lacks t00002/s00/0/cells"):
        as_image(tmp_path / "a.xml")


def test_info_of_a_path_into_a_file(tmp_path, capsys):
    write_views(tmp_path, tiles=(0, 1))
    with pytest.raises(SystemExit) as status:
        main(["info", str(tmp_path / "a.xml/s01")])
    assert not status.value.code
    shown = capsys.readouterr().out
    for row in ("2×1×6×10×12, 2×1×6×5×6", "0 view 1", "x 0.5 micrometer", "x 10 micrometer"):
        assert row in shown


def test_a_raw_part_that_is_cut_short_is_refused(tmp_path):
    values, part = np.arange(24, dtype="u1").reshape(4, 6), tmp_path / "a.bin"
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=values, external=str(part))
    np.testing.assert_array_equal(sd.open_image(tmp_path / "a.h5"), values)
    part.write_bytes(part.read_bytes()[:-1])
    with pytest.raises(sd.InputError, match=r"a\.bin is cut short"):
        sd.open_image(tmp_path / "a.h5")
