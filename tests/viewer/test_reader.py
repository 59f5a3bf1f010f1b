"""What napari is told of each kind of file. `test_window.py` checks what it then draws."""

import numpy as np
import pytest
import tifffile

import sepdask as sd
from benchmarks.viewer.stores import ORIGIN, SPACING, sparse_store, specimen
from sepdask.viewer.reader import layer_data, read

GRAPHML = """<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
<key id="a" attr.name="x"/><key id="b" attr.name="y"/><key id="c" attr.name="z"/>
<graph><node id="1"><data key="a">254</data><data key="b">1010</data><data key="c">-26</data></node>
<node id="2"><data key="a">258</data><data key="b">1010</data><data key="c">-22</data></node>
<edge source="1" target="2"/></graph></graphml>"""


def test_a_region_of_a_result_lies_in_its_place_as_overlays_and_labels(balls, make_model, tmp_path):
    out, model = tmp_path / "part.ome.zarr", make_model(classes=(1, 2, 5))
    image = sd.open_image(balls[0]) / 7
    sd.segment(image, model, out, region="2:6,40:90,100:", uncertainty=True)
    layers = read(str(out))
    assert [(options["name"], kind, options["visible"]) for _, options, kind in layers] == [
        ("part: class 1 probability", "image", False),
        ("part: class 2 probability", "image", True),
        ("part: class 5 probability", "image", True),
        ("part: uncertainty", "image", False),
        ("part: segmentation", "labels", True),
    ]
    for _, options, kind in layers:
        assert options["translate"] == pytest.approx(ORIGIN + np.multiply((2, 40, 100), SPACING))
        assert options["scale"] == pytest.approx(SPACING) and (
            kind == "labels" or options["blending"] == "additive"
        )
    colours = layers[-1][1]["colormap"]
    assert colours == {
        None: "transparent",
        2: layers[1][1]["colormap"],
        5: layers[2][1]["colormap"],
    }


def test_results_without_a_spacing_lie_on_the_images_voxels(balls, tmp_path):
    tifffile.imwrite(
        mask := tmp_path / "truth.tif", balls[1].astype("u1"), metadata={"axes": "ZYX"}
    )
    sd.label_objects(mask, out := tmp_path / "objects.ome.zarr")
    assert read(str(out))[0][2] == "labels"
    image, *results = layer_data([str(balls[0]), str(mask), str(out)], {})
    for data, options, kind in results:
        assert (kind, options["scale"], options["translate"]) == ("labels", SPACING, ORIGIN)
        np.testing.assert_array_equal(data[6] > 0, balls[1][6])
    assert image[1]["metadata"]["sepdask"]["source"] == str(balls[0])


def test_a_colour_picture_keeps_its_colours(tmp_path):
    values = np.random.default_rng(0).integers(0, 99, (20, 30, 3), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb")
    layers = read(str(tmp_path / "a.tif"))
    assert [options["colormap"] for _, options, _ in layers] == ["#FF0000", "#00FF00", "#0000FF"]
    np.testing.assert_array_equal(np.dstack([data for data, *_ in layers]), values)


def test_the_contrast_of_two_terabytes_comes_from_their_small_specimen(tmp_path):
    image, corner = specimen((4, 128, 128))[0], np.array([3008, 12800, 15360])
    path = sparse_store(tmp_path / "a.ome.zarr", (4096, 16384, 16384), corner, image)
    ((levels, options, _),) = read(str(path))
    assert 550 < options["contrast_limits"][1] < 620 and max(levels[-1].shape) <= 256
    np.testing.assert_array_equal(levels[0][3010, 12800:12928, 15360:15488], image[2])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.swc", "1 0 254 1010 -26 1 -1\n2 0 258 1010 -22 1 1\n"),
        (
            "a.swc",
            "\ufeff# unit: nanometer\r\n1 0 254e3 1010e3 -26e3 1 -1\r\n2 0 258e3 1010e3 -22e3 1 1",
        ),
        ("a.swc", "1 0 10 20 2 1 -1\n2 0 20 20 4 1 1\n"),
        ("a.graphml", GRAPHML),
    ],
    ids=["micrometres", "nanometres", "voxels", "graphml"],
)
def test_a_graph_lies_on_its_voxels_with_a_line_in_each_slice(balls, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    _, (vectors, options, kind) = layer_data([str(balls[0]), str(tmp_path / name)], {})
    assert (kind, options["scale"], options["translate"]) == ("vectors", SPACING, ORIGIN)
    expected = [[(2, 20, 10), (1, 0, 5)], [(3, 20, 15), (1, 0, 5)]]
    np.testing.assert_allclose(vectors, expected, atol=1e-6)


def test_a_graph_without_positions_is_refused(tmp_path):
    (tmp_path / "a.graphml").write_text(GRAPHML.replace('"x"', '"weight"'))
    with pytest.raises(sd.InputError, match="nodes have an x and a y"):
        read(str(tmp_path / "a.graphml"))


def test_the_graphs_of_tubes_lie_on_the_tube(balls, tmp_path):
    tube = np.zeros(balls[1].shape, "u1")
    tube[4:7, 96:105, 20:170] = 1
    mask = sd.open_image(balls[0]).copy(data=tube)
    for name in ("a.swc", "a.graphml"):
        sd.measure_tubes(mask, tmp_path / "radii.zarr", graph=tmp_path / name)
        sources = [str(balls[0]), str(tmp_path / "radii.zarr"), str(tmp_path / name)]
        _, radii, (vectors, _, _) = layer_data(sources, {})
        assert radii[1]["blending"] == "additive" and np.ptp(vectors[:, 0, 2]) > 120
        assert np.median(vectors[:, 0, :2], axis=0) == pytest.approx((5, 100), abs=0.1)


def test_clicked_points_lie_on_their_voxels(balls, tmp_path):
    (tmp_path / "a.csv").write_text("index,axis-0,axis-1,axis-2\n0,6,32,96.5\n")
    _, (points, options, kind) = layer_data([str(balls[0]), str(tmp_path / "a.csv")], {})
    assert (kind, options["translate"], points.tolist()) == ("points", ORIGIN, [[6, 32, 96.5]])
