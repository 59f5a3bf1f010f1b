import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.ndimage as ndi
import skimage
import xarray as xr
import yaozarrs
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import sepdask as sd
from sepdask.cli import main
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.inventory import take_inventory
from sepdask.jobs.measure.objects import stages, totals

FIXTURE = Path(__file__).parents[3] / "fixtures/objects_v1"
SPECKS = np.arange(6 * 7).reshape(6, 7) * 37 % 11 < 5


def ids(image, **options):
    report = sd.label_objects(image, "out", overwrite=True, **options)
    found = zarr.open_array("out/0", mode="r")[...]
    assert report.objects == sum(frame.max() for frame in (found if found.ndim > 3 else [found]))
    return found


def scipy_ids(mask, connectivity=1):
    return ndi.label(mask, ndi.generate_binary_structure(mask.ndim, connectivity))[0]


def without_small(labels, min_size):
    kept = np.bincount(labels.ravel()) >= min_size
    kept[0] = False
    return (kept.cumsum() * kept)[labels]


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


@st.composite
def cases(draw):
    """A random field, up to three shards along each of its axes, and a connectivity."""
    shape = draw(st.lists(st.integers(1, 12), min_size=2, max_size=3))
    shard = [draw(st.integers(-(-n // 3), n)) for n in shape]
    block = [n * draw(st.integers(1, 2)) for n in shard]
    field = np.random.default_rng(draw(st.integers(0, 999))).random(shape)
    layout = {"shard": shard, "block": block, "axes": "zyx"[-len(shape) :]}
    return field, layout | {"connectivity": draw(st.integers(1, len(shape)))}


@settings(max_examples=20)
@given(cases(), st.sampled_from([0, 0.1, 0.3, 0.6, 1]), st.sampled_from([0, 3]))
def test_ids_are_scipys(case, share, min_size):
    field, options = case
    expected = without_small(scipy_ids(field < share, options["connectivity"]), min_size)
    np.testing.assert_array_equal(ids(field < share, min_size=min_size, **options), expected)


@settings(max_examples=12)
@given(cases())
def test_objects_of_different_classes_stay_apart_as_in_scikit_image(case):
    field, options = case
    classes = np.array([0, 7, -3], np.int16)[(3 * field).astype(int)]
    expected = skimage.measure.label(classes, connectivity=options["connectivity"])
    np.testing.assert_array_equal(ids(classes, **options), expected)


@settings(max_examples=8)
@given(cases(), st.booleans())
def test_hysteresis_then_holes_then_sizes(case, fill):
    field, options = case
    weak = scipy_ids(field >= 0.3, options["connectivity"])
    mask = np.isin(weak, weak[field >= 0.95])
    mask = ndi.binary_fill_holes(mask) if fill else mask
    found = ids(field, hysteresis=(0.3, 0.95), fill_holes=fill, min_size=2, **options)
    np.testing.assert_array_equal(found, without_small(scipy_ids(mask, options["connectivity"]), 2))


def test_a_helix_through_many_blocks_is_one_object():
    turn, mask = np.linspace(0, 6 * np.pi, 2000), np.zeros((30, 30, 30), bool)
    mask[*np.array([1.5 * turn, 15 + 13 * np.sin(turn), 15 + 13 * np.cos(turn)], int)] = True
    np.testing.assert_array_equal(ids(mask, block=10, connectivity=3, workers=2), mask)


@pytest.mark.parametrize("mirror", [np.s_[:], np.s_[::-1], np.s_[:, ::-1], np.s_[:, :, ::-1]])
def test_cubes_that_touch_at_a_corner_of_eight_blocks(mirror):
    mask = np.zeros((8, 8, 8), bool)
    mask[:4, :4, :4] = mask[4:, 4:, 4:] = True
    assert [ids(mask[mirror], block=4, connectivity=n).max() for n in (2, 3)] == [2, 1]


def test_a_hollow_ball_across_blocks_is_filled_with_its_own_class():
    distance = np.linalg.norm(np.indices((15, 15, 15)) - 7, axis=0)
    shell = 255 * ((distance < 6.5) & ((distance > 4) | (distance < 1))).astype(np.uint8)
    np.testing.assert_array_equal(
        ids(shell, block=5, fill_holes=True, table="t.csv"), distance < 6.5
    )
    assert pd.read_csv("t.csv")["class"].tolist() == [255]
    shell[0, 0, 0] = 3
    with pytest.raises(sd.InputError, match="such as 3 and 255"):
        ids(shell, fill_holes=True)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_the_table_is_regionprops_in_physical_units(name, monkeypatch):
    monkeypatch.setattr(totals, "_ROWS_AT_ONCE", 7)
    rng, spacing, origin = np.random.default_rng(0), (2, 0.5, 0.25), (10, -4, 3)
    classes = rng.choice(3, (9, 10, 11), p=(0.6, 0.2, 0.2)).astype(np.uint8)
    light = rng.integers(0, 60_000, (2, *classes.shape), np.uint16)
    steps = zip("zyx", origin, spacing, classes.shape, strict=True)
    coords = {a: (a, o + s * np.arange(n), {"units": "micrometer"}) for a, o, s, n in steps}
    image = xr.DataArray(classes, coords, ("z", "y", "x"))
    light_image = xr.DataArray(light, dims=("c", "z", "y", "x"))
    found = ids(image, block=4, min_size=2, table=name, intensity=light_image)
    rows = pd.read_csv(name) if name.endswith("csv") else pd.read_parquet(name)
    known = skimage.measure.regionprops(found, np.stack([*light, classes], -1), spacing=spacing)
    assert len(known) > 30
    assert set(rows.pop("unit")) == {"micrometer"}
    expected = [
        (
            r.label,
            r.intensity_max[2],
            r.num_pixels,
            r.area,
            *r.bbox,
            *np.add(r.centroid, origin),
            *r.intensity_mean[:2],
        )
        for r in known
    ]
    np.testing.assert_allclose(rows.iloc[:, :15].to_numpy(float), expected, atol=1e-9)
    assert {path.name for path in Path().iterdir()} == {"out", name}


def test_each_frame_has_its_own_ids():
    frames = np.random.default_rng(0).random((2, 3, 9, 9)) < 0.3
    found = ids(frames, axes="tzyx", block=5, table="t.csv")
    np.testing.assert_array_equal(found, [scipy_ids(frame) for frame in frames])
    assert pd.read_csv("t.csv").groupby("t").id.max().tolist() == [f.max() for f in found]


def test_ids_widen_when_more_than_uint32_could_fit(monkeypatch):
    assert stages.id_dtype((2048, 2048, 2047), 0, classes_touch=False) == np.uint32
    assert stages.id_dtype((2048,) * 3, 0, classes_touch=False) == np.uint64
    assert stages.id_dtype((10_000,) * 3, 300, classes_touch=True) == np.uint32
    monkeypatch.setattr(stages, "_MAX_NARROW_IDS", 5)
    found = ids(SPECKS, block=3)
    assert found.dtype == np.uint64
    np.testing.assert_array_equal(found, scipy_ids(SPECKS))


def test_an_output_of_segment_gives_its_classes_names_and_probabilities(make_model):
    model = make_model("yx", classes=(1, 2, 5), seed=3)
    model = replace(model, background=2, class_names={1: "=1+1", 5: "x;@y"}, threshold=0.6)
    sd.segment(np.random.default_rng(0).uniform(-200, 300, (30, 30)), model, "seg")
    classes, scores = zarr.open("seg/labels/segmentation/0")[...], zarr.open("seg/0")[2] / 255
    expected = skimage.measure.label(classes, background=2, connectivity=1)
    np.testing.assert_array_equal(ids("seg", block=16, table="t.csv"), expected)
    assert set(pd.read_csv("t.csv").class_name) == {"'=1+1", "x;'@y"}
    np.testing.assert_array_equal(ids("seg", label=5), scipy_ids(classes == 5))
    low, high = np.quantile(scores, [0.6, 0.95], method="nearest")
    expected = scipy_ids(
        skimage.filters.apply_hysteresis_threshold(scores, low - 1e-9, high - 1e-9)
    )
    np.testing.assert_array_equal(ids("seg", label=5, hysteresis=(low, high)), expected)
    for options, message in [
        ({"label": 3}, "classes of"),
        ({"hysteresis": (0.1, 0.2)}, "for one class"),
        ({"fill_holes": True}, "for one class"),
        ({"table": "seg/t.csv"}, "would lie inside"),
    ]:
        with pytest.raises(sd.InputError, match=message):
            sd.label_objects("seg", "other", **options)
    with pytest.raises(sd.InputError, match="would be taken for objects"):
        ids(sd.open_image("seg")[0, :20])
    with pytest.raises(sd.InputError, match="lies inside"):
        sd.label_objects("seg", "seg/objects")


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_parts_damage_and_repair_end_in_the_same_valid_output(version):
    mask = np.random.default_rng(0).random((8, 600)) < 0.6
    options = {"shard": (8, 128), "fill_holes": True, "ome_version": version}
    plan = sd.label_objects(mask, "clean", dry_run=True, **options)
    assert (plan.block_counts["objects_merge"], Path("clean").exists()) == (1, False)
    clean = sd.label_objects(mask, "clean", table="clean.csv", **options)
    assert len(files("clean")) <= plan.output_files
    yaozarrs.validate_zarr_store("clean")
    assert sd.label_objects(mask, "out", part="1/2", table="t.csv", **options).objects is None
    sd.label_objects(mask, "out", **options)
    for key in ("holes_pieces/1", "objects_measures/2"):
        Path("out/sepdask/packs", key).write_bytes(b"damaged")
    with pytest.raises(sd.SepdaskError, match="verify --repair"):
        sd.label_objects(mask, "out", table="t.csv", **options)
    assert not Path("t.csv").exists()
    assert sd.verify("out", repair=True).files_damaged == 2
    assert sd.label_objects(mask, "out", table="t.csv", **options).objects == clean.objects
    assert files("out") == files("clean")
    assert len(pd.read_csv("t.csv")) == clean.objects
    assert "objects job" in sd.write_report("out", "r.html").read_text()
    with pytest.raises(sd.InputError, match="min_size was 0 and is now 2"):
        sd.label_objects(mask, "out", min_size=2, **options)


def test_an_output_of_version_1_is_kept_if_finished_and_else_refused():
    shutil.copytree(FIXTURE / "objects", "begun")
    with pytest.raises(sd.InputError, match=r"another version of sepdask.*--overwrite"):
        sd.label_objects(SPECKS, "begun")
    assert sd.label_objects(SPECKS, "begun", overwrite=True).objects == scipy_ids(SPECKS).max()
    shutil.copytree(FIXTURE / "finished", "out")
    options = {"intensity": np.arange(42.0).reshape(6, 7), "min_size": 2}
    assert sd.label_objects(SPECKS, "out", table="t.csv", **options).voxels == 0
    assert Path("t.csv").read_text() == (FIXTURE / "finished.csv").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"connectivity": 3}, "connectivity is 3"),
        ({"min_size": -1}, "min_size is -1"),
        ({"label": 2}, "label is 2"),
        ({"hysteresis": (0.8, 0.2)}, "a low and a high"),
        ({"hysteresis": (0.2, 0.8)}, "needs probabilities"),
        ({"table": "t.xlsx"}, ".csv or .parquet"),
        ({"table": "mine.csv/t.csv"}, "cannot be created"),
        ({"table": "mine.csv"}, "not this job's table"),
        ({"intensity": np.ones((6, 8))}, "that was segmented"),
        ({"channel": 0}, "give that image too"),
        ({"split": "learned"}, "no learned separation"),
        ({"split": "watershed"}, "split is 'watershed'"),
        ({"keep_ids": True}, "holds classes"),
        ({"counts": "c.csv"}, "give regions too"),
        ({"region_names": "mine.csv"}, "give regions too"),
        ({"regions": SPECKS, "counts": "c.csv", "table": "c.csv"}, "its own file"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, message):
    Path("mine.csv").write_text("id,notes\n1,mine\n")
    with pytest.raises(sd.InputError, match=message):
        sd.label_objects(SPECKS, "out", **options)
    assert [path.name for path in Path().iterdir()] == ["mine.csv"]


def test_another_jobs_table_is_kept_and_an_absent_label_is_noticed():
    sd.label_objects(SPECKS, "first", table="t.csv")
    with pytest.raises(sd.InputError, match="not this job's table"):
        sd.label_objects(~SPECKS, "second", table="t.csv")
    with pytest.warns(sd.SepdaskWarning, match="Nothing of the class 1"):
        ids(255 * SPECKS, label=1)


def test_fractions_are_not_taken_for_labels():
    np.testing.assert_array_equal(ids(2.0 * SPECKS), scipy_ids(SPECKS))
    with pytest.raises(sd.InputError, match="give hysteresis"):
        ids(0.5 * SPECKS)


def test_the_command(capsys):
    np.save("p.npy", 0.9 * SPECKS)
    flags = "--hysteresis 0.5,0.8 --connectivity 2 --min-size 2 --intensity p.npy --table t.csv"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(f"objects p.npy --out out {flags} --json".split())
    count = without_small(scipy_ids(SPECKS, 2), 2).max()
    assert json.loads(capsys.readouterr().out)["objects"] == count
    np.testing.assert_allclose(pd.read_csv("t.csv").mean_intensity, [0.9] * count)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["info", "out"])
    assert "p.npy" in capsys.readouterr().out


def test_progress_is_in_plain_words_and_records_keep_their_names(capsys):
    sd.label_objects(np.tile(SPECKS, (1, 700)), "out", fill_holes=True, progress=True)
    lines = capsys.readouterr().err.splitlines()
    assert list(dict.fromkeys(line.partition(":")[0] for line in lines))[:8] == [
        "Finding holes",
        "Matching holes across shards",
        "Joining holes",
        "Finding objects",
        "Matching objects across shards",
        "Joining objects",
        "Writing objects",
        "Writing pyramid level 1",
    ]
    stored = {record.stage for record in take_inventory(OutputFolder.at("out")).records}
    assert {"holes_pieces", "objects_links", "objects_merge", "objects", "level1"} <= stored
