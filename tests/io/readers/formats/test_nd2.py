import struct
import zlib

import numpy as np
import pytest

import sepdask as sd
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image
from sepdask.io.readers.locations import list_images

nd2 = pytest.importorskip("nd2")

VALUES = np.random.default_rng(0).integers(1, 2**16, (3, 2, 4, 2, 6, 7), np.uint16)  # tpzcyx
MAP_END = b"ND2 CHUNK MAP SIGNATURE 0000001!"


def encoded(fields):
    """In Nikon's binary notation for metadata."""
    out = b""
    for key, value in fields.items():
        kind = {bool: 1, int: 3, float: 6, str: 8, dict: 11}[type(value)]
        out += (head := bytes([kind, len(key) + 1]) + f"{key}\0".encode("utf-16-le"))
        if isinstance(value, dict):
            body = encoded(value)
            out += struct.pack("<IQ", len(value), len(head) + 12 + len(body))
            out += body + bytes(8 * len(value))
        elif isinstance(value, str):
            out += f"{value}\0".encode("utf-16-le")
        else:
            out += struct.pack({1: "?", 3: "<I", 6: "<d"}[kind], value)
    return out


def write(path, values, *, compression=2, frames=None, lost=()):
    t, p, z, c, height, width = values.shape
    points = {f"i{n:010}": {"dPosX": 100.0 * n} for n in range(p)}
    loops = {"eType": 4, "uLoopPars": {"uiCount": z, "dZStep": 2.0}}
    timing = {"uiCount": t, "dStart": 0.0, "dPeriod": 50.0, "dDuration": 0.0}
    for kind, fields in ((2, {"Points": points}), (1, timing)):
        loops = {"eType": kind, "uLoopPars": fields, "ppNextLevelEx": {"i0000000000": loops}}
    spectrum = {"uiCount": 1, "pPoint": {"Point0": {"dWavelength": 488.0, "dTValue": 1.0}}}
    optics = {
        "pFluorescentProbe": {f"m_{kind}Spectrum": spectrum for kind in ("Excitation", "Emission")}
    }
    planes = {
        "uiCount": c,
        "sPlaneNew": {f"a{n}": {"sDescription": f"dye {n}"} | optics for n in range(c)},
    }
    stored = np.moveaxis(values, 3, -1).reshape(t * p * z, -1)[:frames]
    attributes = {"uiWidth": width, "uiHeight": height, "uiWidthBytes": 2 * c * width, "uiComp": c}
    attributes |= {"uiBpcInMemory": 16, "uiBpcSignificant": 16, "eCompression": compression}
    attributes["uiSequenceCount"] = len(stored)
    picture = {"bCalibrated": True, "dCalibration": 0.25, "sPicturePlanes": planes}
    chunks = {
        b"ImageAttributesLV!": encoded({"SLxImageAttributes": attributes}),
        b"ImageMetadataLV!": encoded({"SLxExperiment": loops}),
        b"ImageMetadataSeqLV|0!": encoded({"SLxPictureMetadata": picture}),
    }
    for n, frame in enumerate(map(bytes, stored)):
        if n not in lost:
            chunks[b"ImageDataSeq|%d!" % n] = bytes(8) + (
                frame if compression else zlib.compress(frame)
            )

    def chunk(name, content, room=4072):
        return (
            struct.pack("<IIQ", 0x0ABECEDA, room, len(content)) + name.ljust(room, b"\0") + content
        )

    out, listing = (
        bytearray(chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64), 32)),
        b"",
    )
    for name, content in chunks.items():
        listing += name + struct.pack("<QQ", len(out), len(content))
        out += chunk(name, content)
    listing += MAP_END + struct.pack("<Q", len(out))
    path.write_bytes(out + chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", listing, 32))
    return path


@pytest.mark.parametrize("compression", [2, 0])
def test_positions_are_separate_images(tmp_path, check, compression):
    path = write(tmp_path / "a.nd2", VALUES, compression=compression)
    np.testing.assert_array_equal(nd2.imread(path), VALUES)
    with pytest.raises(sd.InputError, match=r"2 along position.*a\.nd2/0"):
        as_image(path)
    assert list_images(str(path)) == [f"{path}/0", f"{path}/1"]
    check(path / "0", VALUES[:, 0].swapaxes(1, 2), "tczyx")
    image = check(path / "1", VALUES[:, 1].swapaxes(1, 2), "tczyx")
    assert (image.voxel_size, image.channel_names) == ((2, 0.25, 0.25), ("dye 0", "dye 1"))
    assert (image.scale["t"], image.units["t"]) == (50, "millisecond")
    with pytest.raises(sd.InputError, match="no image 2"):
        as_image(path / "2")


@pytest.mark.parametrize("fault", [{"frames": 19}, {"lost": [19]}])
def test_absent_frames_are_refused_or_left_out_on_request(tmp_path, check, fault):
    path = write(tmp_path / "a.nd2", VALUES, **fault)
    with pytest.raises(sd.InputError, match=r"first 19 of its 24 planes.*a\.nd2/partial"):
        as_image(path)
    for inner in ("partial/1", "1/partial"):
        check(path / inner, VALUES[:2, 1].swapaxes(1, 2), "tczyx")


def test_damage_and_lossy_compression_are_refused(tmp_path):
    path = write(tmp_path / "a.nd2", VALUES[:, :1])
    image = as_image(path)
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(sd.InputError, match="has changed"):
        image.read(Region.whole((1, 1, 1)))
    with pytest.raises(sd.InputError, match="damaged"):
        as_image(path)
    with pytest.raises(sd.InputError, match="lossy"):
        as_image(write(path, VALUES, compression=1))


def test_pixels_are_read_even_if_the_description_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(nd2.ND2File, "metadata", property(lambda _: 1 / 0))
    with pytest.warns(sd.SepdaskWarning, match="--voxel-size"):
        image = sd.open_image(write(tmp_path / "a.nd2", VALUES[:, :1]))
    np.testing.assert_array_equal(image, VALUES[:, 0].swapaxes(1, 2))


def test_a_region_reads_only_its_frames(tmp_path, monkeypatch):
    values = np.arange(200, dtype="u2").reshape(1, 1, -1, 1, 1, 1) + np.zeros((128, 128), "u2")
    read, original = [], nd2.ND2File.read_frame
    monkeypatch.setattr(nd2.ND2File, "read_frame", lambda f, n: read.append(n) or original(f, n))
    box = sd.open_image(write(tmp_path / "a.nd2", values))[70:73, :8, :8].values
    assert box[:, 0, 0].tolist() == read == [70, 71, 72]


def test_from_a_web_server(tmp_path, web, check):
    write(tmp_path / "a.nd2", VALUES)
    check(f"{web}/a.nd2/1", VALUES[:, 1].swapaxes(1, 2), "tczyx")


def test_workers_convert_a_position(tmp_path):
    path = write(tmp_path / "a.nd2", VALUES) / "1"
    sd.convert(path, tmp_path / "out.zarr", workers=1)
    np.testing.assert_array_equal(sd.open_image(tmp_path / "out.zarr"), VALUES[:, 1].swapaxes(1, 2))
