import struct

import numpy as np
import pytest

import sepdask as sd
from sepdask.io.image.opening import as_image
from sepdask.io.readers.locations import list_images

liffile = pytest.importorskip("liffile")

VALUES = np.random.default_rng(0).integers(1, 2**16, (2, 4, 3, 6, 7), np.uint16)
DIMENSIONS = {"x": 1, "y": 2, "z": 3, "t": 4, "λ": 5, "m": 10}


def write(path, *images):
    """An image is its stored axes and its values, whose rows may be padded. All share a name."""
    elements, blocks = "", b""
    for n, (axes, values) in enumerate(images):
        described = {"Channels": "", "Dimensions": ""}
        for axis, size, stride in zip(axes, values.shape, values.strides, strict=True):
            if axis in DIMENSIONS:
                described["Dimensions"] += (
                    f'<DimensionDescription DimID="{DIMENSIONS[axis]}" NumberOfElements="{size}" '
                    f'Origin="1e-6" Length="{(size - 1) * (-2e-6 if axis == "z" else 5e-7)}" '
                    f'Unit="m" BytesInc="{stride}" BitInc="0"/>'
                )
        axis = next((i for i, letter in enumerate(axes) if letter in "cs"), None)
        for c in range(1 if axis is None else values.shape[axis]):
            described["Channels"] += (
                f'<ChannelDescription DataType="0" ChannelTag="{(3 - c) * ("s" in axes)}" '
                'Resolution="16" NameOfMeasuredQuantity="" Min="0" Max="1" Unit="" LUTName="" '
                f'IsLUTInverted="0" BytesInc="{c * values.strides[axis or 0]}" BitInc="0"/>'
            )
        description = "".join(f"<{tag}>{text}</{tag}>" for tag, text in described.items())
        elements += (
            f'<Element Name="Series"><Data><Image><ImageDescription>{description}'
            f'</ImageDescription></Image></Data><Memory MemoryBlockID="M{n}"/></Element>'
        )
        content = (values if values.base is None else values.base).tobytes()
        blocks += struct.pack("<IIBQBI", 0x70, 18, 0x2A, len(content), 0x2A, 2)
        blocks += f"M{n}".encode("utf-16-le") + content
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="a">'
        f"<Children>{elements}</Children></Element></LMSDataContainerHeader>"
    )
    head = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml))
    path.write_bytes(head + xml.encode("utf-16-le") + blocks)
    return path


def test_images_and_tiles(tmp_path, check):
    path = write(tmp_path / "a.lif", ("tzcyx", VALUES), ("mzcyx", VALUES // 2))
    assert list_images(str(path)) == [f"{path}/{inner}" for inner in ("0", "1/0", "1/1")]
    image = check(path / "0", VALUES.swapaxes(1, 2), "tczyx")
    assert (image.voxel_size, image.origin) == ((2, 0.5, 0.5), image.origin | {"y": 1, "x": 1})
    with pytest.raises(sd.InputError, match=r"2 along tile.*a\.lif/1/0"):
        as_image(path / "1")
    check(path / "1/1", VALUES[1].swapaxes(0, 1) // 2, "czyx")


def test_the_tiles_of_an_only_image(tmp_path, check):
    path = write(tmp_path / "a.lif", ("mzcyx", VALUES))
    np.testing.assert_array_equal(liffile.imread(path), VALUES)
    for inner, values in zip(list_images(str(path)), VALUES, strict=True):
        check(inner, values.swapaxes(0, 1), "czyx")


def test_wavelengths_and_colours_are_channels(tmp_path, check):
    path = write(tmp_path / "a.lif", ("λzcyx", VALUES))
    check(path, VALUES.swapaxes(1, 2).reshape(6, 4, 6, 7), "czyx")
    padded = np.zeros((6, 8, 3), np.uint16)
    padded[:, :7] = np.moveaxis(VALUES[0, 0, ::-1], 0, -1)
    check(write(path, ("yxs", padded[:, :7])), VALUES[0, 0], "cyx")


def test_a_file_that_is_cut_short_is_refused_or_read_in_part_on_request(tmp_path, check):
    path = write(tmp_path / "a.lif", ("tzcyx", VALUES), ("tzcyx", VALUES))
    path.write_bytes(path.read_bytes()[:-1])
    check(path / "0", VALUES.swapaxes(1, 2), "tczyx")
    with pytest.raises(sd.InputError, match=r"first 23 of its 24 planes.*a\.lif/1/partial"):
        as_image(path / "1")
    check(path / "1/partial", VALUES[:1].swapaxes(1, 2), "tczyx")
    path.write_bytes(path.read_bytes()[: -VALUES.nbytes - 10])
    with pytest.raises(sd.InputError, match="damaged"):
        as_image(path / "1")
