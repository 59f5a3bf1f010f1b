import numpy as np
import pytest

from sepdask.errors import InputError
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image
from sepdask.io.labels.clicks import Clicks, object_radii
from sepdask.io.labels.points import Points, is_points, read_points

STACK = as_image(np.zeros((2, 6, 20, 30), np.uint8), axes="czyx", voxel_size=(2, 0.5, 0.5))


def markers(image, *kinds):
    def marker(place):
        return "".join(f"<Marker{a}>{n}</Marker{a}>" for a, n in zip("ZYX", place, strict=True))

    listed = "".join(
        f"<Marker_Type><Type>{n}</Type>{''.join(f'<Marker>{marker(p)}</Marker>' for p in kind)}"
        "</Marker_Type>"
        for n, kind in enumerate(kinds, 1)
    )
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n<CellCounter_Marker_File><Image_Properties>'
        f"<Image_Filename>{image}</Image_Filename></Image_Properties>"
        f"<Marker_Data>{listed}</Marker_Data></CellCounter_Marker_File>"
    )


@pytest.mark.parametrize(
    ("name", "text", "units"),
    [
        ("napari.csv", "index,axis-0,axis-1,axis-2\n0,1.0,4,7\n1,4,10,29\n", None),
        ("channel.csv", "index,axis-0,axis-1,axis-2,axis-3\n0,1,1,4,7\n1,1,4,10,29\n", None),
        ("excel.CSV", "\ufeffX; Y; Z\r\n3,5;2;2\r\n14,5;5;8\r\n\r\n", "micrometres"),
        ("hyperstack.xml", markers("a.tif", [(4, 4, 7)], [(10, 10, 29)]), None),
        ("one_channel.xml", markers("a.tif", [(2, 4, 7), (5, 10, 29)]), None),
        ("cellfinder.xml", markers("placeholder.tif", [(3, 3, 3)], [(1, 4, 7), (4, 10, 29)]), None),
    ],
)
def test_each_programs_points_land_on_the_same_voxels(tmp_path, name, text, units):
    (path := tmp_path / name).write_bytes(text.encode())
    points = read_points(path, STACK, units=units)
    assert is_points(path)
    assert points[points.is_object].places.tolist() == [[1, 4, 7], [4, 10, 29]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "index,axis-0,axis-1\n0,1,2\n", "has the axes z, y, x"),
        ("a.csv", "z,y,x\n1,2,3\n1,2,300\n", "1 of the 2 points"),
        ("a.csv", "z,y,x\n1,2,nan\n", "Line 2"),
        ("a.csv", "index,axis-0,axis-1,axis-2\n", "no point"),
        ("a.csv", "index,shape-type,vertex-index,axis-0,axis-1\n0,polygon,0,1,1\n", "shapes"),
        ("a.xml", markers("placeholder.tif", [(3, 3, 3)]), "no cell"),
        ("a.xml", markers("a.tif", [(3, 3, 3)])[:-9], "not Cell Counter's"),
    ],
)
def test_unfit_points_are_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_points(tmp_path / name, STACK)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_click_has_a_core_a_ring_and_background_within_the_clicks_box(sign):
    centres = np.array([[30.0, 30], [30, 90], [70, 60]])
    y, x = np.indices((120, 140))
    blobs = sum(0.5 ** (((y - a) / 4) ** 2 + ((x - b) / 8) ** 2) for a, b in centres)
    noise = np.random.default_rng(0).normal(0, [[[5]], [[0.01]]], (2, *y.shape))
    image = as_image(noise + np.stack([0 * blobs, sign * blobs]), axes="cyx")
    points = Points("p", np.zeros(3, int), centres, np.ones(3, bool))
    np.testing.assert_allclose(object_radii([(points, image)], (0, 1)), (4, 8), rtol=0.1)
    clicks = Clicks(points, np.array([4, 8]), y.shape, is_complete=False)
    box, numbers, labelled = clicks.read(Region.whole(y.shape), 0)
    assert box == Region((24, 18), (77, 103))
    line = np.where(labelled, numbers.astype(int), -1)[70 - 24, 60 - 18 :][:14]
    assert line.tolist() == [3] * 7 + [-1] * 5 + [0] * 2
