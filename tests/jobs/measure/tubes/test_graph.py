"""The graph and its files, as networkx, MorphIO and pandas read them."""

import os
import re
from pathlib import Path

import morphio
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import euler_number

import sepdask as sd
from benchmarks.phantoms import lattice, tube, vessels
from sepdask.errors import OutputExistsError
from sepdask.jobs.measure.tubes import tracing

pytestmark = pytest.mark.filterwarnings("ignore:.*(hollow|tangles):sepdask.errors.SepdaskWarning")
few = settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
FILES = {"graph": "g.graphml", "branches": "b.csv", "table": "t.csv"}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tracing, "TILE_SIDE", {2: 32, 3: 32})


def measure(mask, **options):
    for name in ("g.swc", *FILES.values()):
        Path(name).unlink(missing_ok=True)
    return sd.measure_tubes(mask, "out", overwrite=True, **FILES | options)


def read_graph():
    return nx.read_graphml("g.graphml", node_type=int, force_multigraph=True)


def length_of(points):
    return np.linalg.norm(np.diff(np.array(points, float)[:, :3], axis=0), axis=1).sum()


def swc_length(path="g.swc"):
    neuron = morphio.Morphology(path, warning_handler=morphio.WarningHandlerCollector())
    return sum(length_of(section.points) for section in neuron.iter())


def blobs(seed, shape):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2) > 0.04


# In the second, a plane of vessels along each axis lies in the seam of two tiles.
@pytest.mark.parametrize(
    ("counts", "pitch", "radius", "spacing"),
    [((2, 3, 4), 25, 3, (2, 1, 1)), ((3, 3, 3), 20, 2.5, (1, 1, 1)), ((4, 5), 30, 3.5, (1, 1))],
)
def test_a_lattice_has_its_nodes_branches_and_loops(counts, pitch, radius, spacing):
    report = measure(lattice(counts, pitch, radius, spacing), voxel_size=spacing, max_radius=6)
    assert report.total.mean_radius == pytest.approx(radius, rel=0.08)
    found, grid = read_graph(), nx.MultiGraph(nx.grid_graph(counts[::-1]))
    length = pitch * grid.number_of_edges()
    for corner in [node for node, degree in grid.degree if degree == 2]:  # in 2D, only a bend
        grid.add_edge(*grid[corner])
        grid.remove_node(corner)
    places = {n: [data[axis] for axis in "zyx"[-len(counts) :]] for n, data in found.nodes.items()}
    named = nx.relabel_nodes(found, {n: tuple(int(x // pitch) for x in places[n]) for n in found})
    assert sorted(map(sorted, named.edges())) == sorted(map(sorted, grid.edges()))
    np.testing.assert_allclose(np.array([*places.values()]) % pitch, pitch // 2, atol=2)
    nodes, branches = len(grid), grid.number_of_edges()
    loops = branches - nodes + 1
    assert report.counts == {"nodes": nodes, "branches": branches, "pieces": 1, "loops": loops}
    assert (report.total.branch_points, report.total.length) == (nodes, pytest.approx(length, 0.03))


@few
@given(st.integers(0, 999), st.sampled_from([(12, 40, 45), (70, 90)]), st.data())
def test_nothing_depends_on_shards_or_blocks(seed, shape, data):
    mask, atlas = blobs(seed, shape), 3 * blobs(seed + 1, shape).astype("u1")
    shard = tuple(data.draw(st.integers(n // 3, n)) for n in shape)
    block = tuple(n * data.draw(st.integers(1, 3)) for n in shard)
    results = []
    for layout in ({}, {"shard": shard, "block": block}):
        measure(mask, regions=atlas, bridge=6, max_radius=6, **layout)
        results.append(
            [zarr.open("out/0")[...].tobytes(), *map(Path.read_text, map(Path, FILES.values()))]
        )
    assert results[0] == results[1]


def test_worker_processes_give_the_same_graph():
    mask = vessels((64, 64, 96))
    measure(mask, graph="g.swc")
    sd.measure_tubes(mask, "other", graph="other.swc", workers=2, shard=24)
    assert Path("other.swc").read_text() == Path("g.swc").read_text()


@few
@given(st.integers(0, 999), st.sampled_from([(20, 50, 50), (90, 90)]))
def test_the_files_hold_the_curves_that_are_totalled(seed, shape):
    options = {"voxel_size": (1.5, 0.5, 0.5)[-len(shape) :], "max_radius": 5}
    report = measure(mask := blobs(seed, shape), **options)
    sd.measure_tubes(mask, "out", graph="g.swc", **options)
    total, rows, graph = report.total, pd.read_csv("b.csv", index_col="id"), read_graph()
    assert (rows.length.sum(), swc_length()) == pytest.approx([total.length] * 2, rel=1e-4)
    assert np.average(rows.mean_radius, weights=rows.length) == pytest.approx(total.mean_radius)
    assert sum(degree > 2 for _, degree in graph.degree) == total.branch_points
    assert rows.object.nunique() == nx.number_connected_components(graph) == report.counts["pieces"]
    for *ends, key, data in graph.edges(keys=True, data=True):
        points = np.array([point.split() for point in data["points"].split(";")], float)
        row = rows.loc[int(key[1:])]
        assert sorted(ends) == sorted([row.start_node, row.end_node])
        assert (length_of(points), data["length"]) == pytest.approx([row.length] * 2, abs=0.01)
        expected = [[row.start_x, row.start_y], [row.end_x, row.end_y]]
        np.testing.assert_allclose(points[[0, -1], :2], expected, atol=1e-4)
    nodes = np.loadtxt("g.swc")
    cuts = re.findall(r"node (\d+) joins node (\d+)", Path("g.swc").read_text())
    assert (len(cuts), (nodes[:, 6] < 0).sum()) == (report.counts["loops"], report.counts["pieces"])
    assert (nodes[:, 6] < nodes[:, 0]).all()
    for end, node in np.array(cuts, int) - 1:
        np.testing.assert_array_equal(nodes[end, 2:6], nodes[node, 2:6])


@few
@given(st.integers(0, 999))
def test_seams_neither_break_nor_join_tubes(seed):
    mask = vessels((64, 64, 96), seed)
    counts = measure(mask, max_radius=9).counts
    assert counts["pieces"] == ndimage.label(mask, np.ones((3, 3, 3)))[1]
    filled = np.pad(ndimage.binary_fill_holes(mask), 1)
    assert counts["loops"] <= counts["pieces"] - euler_number(filled, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tracing.TILE_SIDE, 3, 96)
        assert measure(mask, max_radius=9).counts == counts


def test_a_ribbon_wider_than_the_halo_stays_whole_and_a_huge_sheet_gets_a_warning(monkeypatch):
    monkeypatch.setitem(tracing.TILE_SIDE, 3, 100)
    ribbon = np.zeros((3, 200, 200), bool)
    ribbon[1, 10:190, 20:150] = True
    report = measure(ribbon)
    assert (report.counts["branches"], report.doubts) == (1, ())
    with pytest.warns(sd.SepdaskWarning, match="has sheets"):
        measure(np.pad(np.ones((1, 300, 300), bool), 1), max_radius=2)


def test_a_loose_end_at_a_seam_is_joined_to_the_nearest(monkeypatch):
    trace = tracing.find_centrelines

    def shifted_on_the_right(mask, spacing, context, box, *others):
        return trace(np.roll(mask, 2 * bool(box.start[1]), 0), spacing, context, box, *others)

    monkeypatch.setattr(tracing, "find_centrelines", shifted_on_the_right)
    mask = np.zeros((30, 60), bool)
    mask[4:7] = mask[20:23] = True
    assert measure(mask).counts == {"nodes": 4, "branches": 2, "pieces": 2, "loops": 0}


def test_a_ring_is_one_branch_without_a_tortuosity_and_an_arc_has_one():
    y, x = np.indices((70, 70)) - 35
    ring = abs(np.hypot(y, x) - 28) < 3
    assert measure(ring).counts == {"nodes": 1, "branches": 1, "pieces": 1, "loops": 1}
    assert pd.read_csv("b.csv").tortuosity.isna().all()
    assert nx.number_of_selfloops(read_graph()) == 1
    measure(ring[35:])
    assert pd.read_csv("b.csv").tortuosity[0] == pytest.approx(np.pi / 2, rel=0.04)


def test_places_are_physical_and_a_tree_grows_from_its_thickest_end():
    mask = tube((12, 40, 90), (6, 20, 5), (6, 20, 40), 2)
    mask |= tube(mask.shape, (6, 20, 40), (6, 20, 80), 4) | tube(
        mask.shape, (6, 20, 40), (6, 36, 30), 2
    )
    starts = dict(zip("zyx", (100, 0, -50), strict=True))
    coords = {a: starts[a] + 0.5 * np.arange(n) for a, n in zip("zyx", mask.shape, strict=True)}
    measure(xr.DataArray(mask, coords), graph="g.swc", region=":,5:,:")
    np.testing.assert_allclose(np.loadtxt("g.swc")[0, 2:], [-10, 10, 103, 2, -1], atol=0.6)


def test_branches_and_totals_have_their_objects_and_named_regions():
    mask, atlas = np.zeros((30, 90), bool), np.repeat([[5, 6, 6]] * 3, 3, axis=1)
    mask[4:9, :40] = mask[20:25] = mask[0, 0] = True
    Path("names.csv").write_text("id,name,parent_id\n1,brain,\n5,=left & <\x0b,1\n6,right,1\n")
    sd.label_objects(mask, "objects")
    report = measure("objects", regions=atlas, region_names="names.csv", branches="b.parquet")
    rows = pd.read_parquet("b.parquet").sort_values("object")
    assert (rows.object.tolist(), rows.region.tolist()) == ([2, 3], [5, 6])
    assert {name for *_, name in read_graph().edges(data="region_name")} == {"=left & <", "right"}
    totals = pd.read_csv("t.csv", keep_default_na=False)
    assert totals.region_name.tolist() == ["", "brain", "'=left & <", "right"]
    np.testing.assert_allclose(totals.length, [127.5, 127.5, 60, 67.5], atol=1)
    assert report.regions[1] == report.total


def test_frames_are_apart_and_swc_cannot_hold_them():
    frames = np.zeros((3, 12, 50), bool)
    frames[::2, 4:9] = True
    assert measure(frames, axes="tyx").counts["pieces"] == 2
    assert pd.read_csv("b.csv").t.tolist() == [0, 2]
    assert sorted(t for _, t in read_graph().nodes(data="t")) == [0, 0, 2, 2]
    with pytest.raises(sd.InputError, match="SWC has no time"):
        measure(frames, axes="tyx", graph="g.swc")


def test_an_empty_mask_gives_empty_files():
    mask = np.zeros((5, 6, 7), bool)
    assert set(measure(mask).counts.values()) == {0}
    assert (len(read_graph()), len(pd.read_csv("b.csv"))) == (0, 0)
    sd.measure_tubes(mask, "out", graph="g.swc")
    assert all(line.startswith("#") for line in Path("g.swc").read_text().splitlines())


@pytest.mark.parametrize(("key", "name"), [("graph", "mine.swc"), ("branches", "mine.csv")])
def test_only_the_jobs_own_unedited_file_is_replaced(key, name):
    mask, file = lattice((2, 2), 20, 2), Path(name)
    file.write_text("a week of tracing")
    with pytest.raises(OutputExistsError, match="never replaced"):
        sd.measure_tubes(mask, "out", overwrite=True, **{key: name})
    assert (os.listdir(), file.read_text()) == ([name], "a week of tracing")  # noqa: PTH208
    file.unlink()
    sd.measure_tubes(mask, "out", **{key: name})
    before = file.read_text()
    sd.measure_tubes(mask[:20], "out", overwrite=True, **{key: name})
    assert file.read_text() != before
    file.write_text(edited := file.read_text() + "# proofread")
    with pytest.raises(OutputExistsError, match="never replaced"):
        sd.measure_tubes(mask[:20], "out", **{key: name})
    assert file.read_text() == edited


@pytest.mark.skipif("SEPDASK_DATA" not in os.environ, reason="needs SEPDASK_DATA")
def test_a_real_neuron_is_one_tree_of_the_totals_length(monkeypatch):
    folder = Path(os.environ["SEPDASK_DATA"], "diadem_op")
    monkeypatch.setitem(tracing.TILE_SIDE, 3, 256)
    report = measure(folder / "OP_1_mask.tif", graph="g.swc", voxel_size=(1, 0.33, 0.33))
    assert report.counts["pieces"] == 1
    lengths = swc_length(), pd.read_csv("b.csv").length.sum()
    assert lengths == pytest.approx([report.total.length] * 2, rel=1e-4)
