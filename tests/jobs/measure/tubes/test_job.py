import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaozarrs
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import block_reduce, euler_number

import sepdask as sd
from benchmarks.accuracy.tubes import LENGTH, straight
from benchmarks.phantoms import tube
from sepdask.cli import main
from sepdask.jobs.measure.tubes import tracing
from sepdask.kernels.morphology.thinning import thin

FIXTURE = Path(__file__).parents[3] / "fixtures/objects_v1/tubes"
BAND = np.pad(np.ones((3, 40), bool), [(3, 3), (0, 0)])


def measure(mask, **options):
    return sd.measure_tubes(mask, "out", overwrite=True, **options)


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from([1, 9]), st.sampled_from([1.0, 2.5]))
def test_thinning_keeps_the_topology_and_measures_scipys_distances(seed, depth, step):
    noise = np.random.default_rng(seed).standard_normal((depth, 14, 15))
    mask, spacing = ndimage.gaussian_filter(noise, 1) > 0, np.array([step, 1, 1])
    voxels, depths, _ = thin(mask, spacing, (0, 0, 0), 30)
    curves = np.zeros_like(mask)
    curves[*voxels.T] = True
    assert curves.sum() < mask.sum() / 2

    def topology(image):
        parts = ndimage.label(image, np.ones((3, 3, 3)))[1], ndimage.label(~np.pad(image, 1))[1]
        return *parts, euler_number(np.pad(image, 1), 3)

    assert topology(curves) == topology(mask)
    expected = ndimage.distance_transform_edt(mask, spacing)[curves]
    np.testing.assert_allclose(depths, expected, rtol=1e-5)


@pytest.mark.parametrize("heading", [(0, 0, 1), (1, 1, 1), (1, 0, 5), (5, 1, 2)])
@pytest.mark.parametrize(("spacing", "radius"), [((1, 1, 1), 3.5), ((3, 1, 1), 6)])
def test_length_and_radius_of_a_straight_tube(heading, spacing, radius):
    mask = straight(heading, radius, spacing)
    report = measure(mask, voxel_size=np.multiply(spacing, 0.5))
    assert report.unit == "micrometer"
    assert report.total.length == pytest.approx(LENGTH / 2, rel=0.03)
    assert report.total.mean_radius == pytest.approx(radius / 2, rel=0.05)
    assert (report.total.branch_points, report.total.volume_fraction) == (0, mask.mean())


@pytest.mark.parametrize("shape", [(1, 70, 70), (15, 70, 70)])
def test_a_ring(shape):
    z, y, x = np.indices(shape) - np.reshape(shape, (3, 1, 1, 1)) // 2
    total = measure((np.hypot(np.hypot(y, x) - 28, z) < 4).squeeze()).total
    assert total.length == pytest.approx(2 * np.pi * 28, rel=0.02)
    assert (total.mean_radius, total.branch_points) == (pytest.approx(4, rel=0.05), 0)


def test_a_tree_whatever_the_blocks():
    shape, root = (30, 90, 100), (15, 45, 45)
    ends = [(root, (12, 45, 6)), (root, (22, 10, 85)), (root, (8, 80, 90))]
    mask = np.any([tube(shape, *pair, 3) for pair in ends], axis=0)
    whole = measure(mask, max_radius=4).total
    assert whole.length == pytest.approx(
        sum(np.linalg.norm(np.subtract(*e)) for e in ends), rel=0.03
    )
    assert whole.branch_points == 1
    radii = zarr.open("out/0")[...]
    assert ndimage.label(radii, np.ones((3, 3, 3)))[1] == 1
    assert np.median(radii[radii > 0]) == pytest.approx(3, rel=0.05)
    assert mask[radii > 0].all()
    yaozarrs.validate_zarr_store("out")
    cut = measure(mask, max_radius=4, block=(15, 45, 25)).total
    assert cut == whole
    np.testing.assert_array_equal(zarr.open("out/0")[...], radii)


def test_each_level_holds_the_greatest_radius_below_it(monkeypatch):
    monkeypatch.setitem(tracing.TILE_SIDE, 2, 151)
    measure(tube((31, 1101), (4, 3), (27, 1099), 2.5), shard=(7, 200))
    levels = [zarr.open(f"out/{level}")[...] for level in range(3)]
    for finer, coarser in itertools.pairwise(levels):
        np.testing.assert_array_equal(coarser, block_reduce(finer, 2, np.max))


def test_a_coarse_atlas_shares_out_the_totals_of_each_frame():
    frames, atlas = np.zeros((2, 12, 600), bool), np.repeat([[7, 0, 900]] * 6, 100, axis=1)
    frames[0, 4:9] = True
    report = measure(frames, axes="tyx", voxel_size=(2, 2), regions=atlas, block=128, table="t.csv")
    assert list(report.regions) == [0, 7, 900]
    rows = pd.read_csv("t.csv")
    assert rows[rows.t == 0].region.tolist() == ["all", "0", "7", "900"]
    np.testing.assert_allclose(rows[rows.t == 0].length, [1200, 400, 400, 400], rtol=0.01)
    np.testing.assert_allclose(
        rows[rows.t == 0][["mean_radius", "volume_fraction"]], [[5, 5 / 12]] * 4, rtol=0.01
    )
    assert rows[rows.t == 1].mean_radius.isna().all()
    assert report.regions[7].volume == 2 * 12 * 200 * 4
    assert sd.verify("out").ok


@pytest.mark.parametrize("rows", [np.s_[3:20], np.s_[:]])
def test_a_tube_over_the_largest_radius_is_left_out_with_a_warning(rows):
    mask = np.zeros((24, 60), bool)
    mask[rows] = True
    with pytest.warns(sd.SepdaskWarning, match="radius over 4"):
        assert measure(mask, max_radius=4).total.length == 0


def test_cavities_add_no_length_and_a_ragged_tube_gets_a_warning():
    z, y, _ = np.indices((24, 24, 100))
    distance = np.hypot(z - 11.3, y - 11.6)
    pitted = distance < 5
    pitted[11, 11, 10::20] = False
    for mask in (pitted, pitted[11]):
        total = measure(mask).total
        assert (total.length, total.branch_points) == (pytest.approx(100, rel=0.02), 0)
    with pytest.warns(sd.SepdaskWarning, match="are tangles"):
        measure(distance + np.random.default_rng(0).normal(0, 0.6, z.shape) < 5)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_hollow_tube_with_open_ends_is_filled_or_gets_a_warning(order):
    z, y, x = np.indices((24, 44, 100))
    distance = np.hypot(z - 11.3, (y - 11.6 - 0.2 * x) / np.hypot(1, 0.2))
    wall = ((distance < 6) & (distance > 4)).transpose(order)
    total = measure(wall, hollow=True).total
    assert (total.length, total.mean_radius) == pytest.approx((102, 6), rel=0.04)
    with pytest.warns(sd.SepdaskWarning, match="look hollow"):
        measure(wall)


def test_a_speck_has_no_length_and_the_thinnest_line_has_a_radius():
    line = np.zeros((30, 30, 30), bool)
    line[5, 5, 5] = True
    assert measure(line).total.length == 0
    line[*np.tile(np.arange(30), (3, 1))] = True
    assert measure(line).total.mean_radius == pytest.approx(0.5, rel=0.2)


def test_nothing_has_no_length():
    total = measure(np.zeros((5, 6, 7), np.uint8)).total
    assert (total.length, total.mean_radius, total.volume) == (0, None, 210)


def test_an_unfinished_output_of_version_1_is_refused_until_it_is_replaced():
    shutil.copytree(FIXTURE, "out")
    with pytest.raises(sd.InputError, match=r"earlier version.*--overwrite"):
        sd.measure_tubes(BAND, "out")
    assert measure(BAND).total.length == pytest.approx(40, rel=0.02)


def test_a_finished_output_of_version_1_keeps_its_totals_and_its_table():
    shutil.copytree(FIXTURE.with_name("tubes_finished"), "out")
    table = shutil.copy(FIXTURE.with_name("tubes_finished.csv"), Path("t.csv"))
    before = table.read_text()
    report = sd.measure_tubes(BAND, "out", table=table)
    assert (report.voxels, report.counts, table.read_text()) == (0, None, before)
    assert report.total.length == pd.read_csv(table).length[0]
    with pytest.raises(sd.InputError, match=r"kept no graph.*--overwrite"):
        sd.measure_tubes(BAND, "out", graph="g.swc")
    assert measure(BAND, graph="g.swc").counts["branches"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_radius": 0.1}, "must be from 1 to 200"),
        ({"max_radius": "5"}, "max_radius is '5'"),
        ({"regions": np.ones((9, 39), int)}, "looks cropped"),
        ({"table": "out/t.csv"}, "would lie inside"),
        ({"graph": "out/g.swc"}, "would lie inside"),
        ({"graph": "g.csv"}, r"must end in \.swc or \.graphml"),
        ({"table": "t.csv", "branches": "./t.csv"}, "Give each its own"),
        ({"region_names": "names.csv"}, "give regions too"),
        ({"bridge": 0}, "bridge is 0, but must be from 1 to 64"),
        ({"probabilities": BAND / 2}, "give bridge"),
        ({"bridge": 5, "probabilities": BAND}, "neither an output of segment"),
        ({"bridge": 5, "probabilities": BAND[1:] / 2}, "Give those that it was made from"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, message):
    with pytest.raises(sd.InputError, match=message):
        measure(BAND, **options)
    assert not list(Path().iterdir())


def test_the_command(capsys):
    np.save("band.npy", BAND)
    for flags in ("--dry-run", "--json", ""):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(f"tubes band.npy --out out --voxel-size 2,2 --regions band.npy {flags}".split())
        printed = capsys.readouterr().out
        if flags == "--json":
            assert json.loads(printed)["regions"]["1"]["length"] == pytest.approx(80, rel=0.02)
    assert "Mean radius: 3 µm" in printed
