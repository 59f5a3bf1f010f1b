"""Job files that go from acquisitions to a table, night after night."""

import csv
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

import sepdask as sd
from sepdask.batch import arrival
from sepdask.engine import run as engine
from sepdask.io.output.ownership import RECEIPT

STUDY = """
version = 1
inputs = "raw/*.tif"
summary = "tables/summary.csv"

[[steps]]
run = "denoise"
sigma = 0
out = "clean/{name}.zarr"
keep = false

[[steps]]
run = "segment"
model = "axons.sepdask"
shard = 16
out = "masks/{name}.zarr"

[[steps]]
run = "evaluate"
truth = "truth/{name}.tif"

[[steps]]
run = "report"
out = "pages/{name}.html"

[[steps]]
run = "objects"
table = "tables/{name}.csv"
out = "objects/{name}.zarr"

[[steps]]
run = "tubes"
image = "masks/{name}.zarr"
out = "tubes/{name}.zarr"

[[steps]]
run = "verify"
"""
DENOISE = '[[steps]]\nrun = "denoise"\nsigma = 0\nout = "clean/{name}.zarr"\nkeep = false\n'
pytestmark = pytest.mark.filterwarnings("ignore::sepdask.SepdaskWarning")


def table(job, name="tables/summary.csv"):
    with (job.path / name).open(newline="", encoding="utf-8") as file:
        return {row["input"].removeprefix(f"{job.path}/"): row for row in csv.DictReader(file)}


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_three_nights_with_a_bad_input_a_kill_and_a_change(job, monkeypatch, tmp_path):
    def acquire(name, seed):
        images[name] = job.add(f"raw/{name}.tif", seed)
        (job.path / "truth").mkdir(exist_ok=True)
        tifffile.imwrite(job.path / f"truth/{name}.tif", (images[name] > 50).astype("u1"))

    def check_row(name):
        sd.segment(images[name], job.model, tmp_path / "mask", overwrite=True)
        mask = sd.open_image(tmp_path / "mask/labels/segmentation").values > 0
        row, truth = table(job)[f"raw/{name}.tif"], images[name] > 50
        assert int(row["objects"]) == ndimage.label(mask)[1]
        assert float(row["f1"]) == pytest.approx(
            2 * (mask & truth).sum() / (mask.sum() + truth.sum())
        )
        tubes = sd.measure_tubes(mask, tmp_path / "tubes", overwrite=True)
        assert float(row["length"]) == tubes.total.length

    images = {}
    job.file.write_text(STUDY)
    acquire("a", 1)
    (job.path / "raw/bad.tif").write_bytes(b"II*\0 cut short")
    assert job.states() == {"raw/a.tif": "done", "raw/bad.tif": "failed"}
    check_row("a")
    assert table(job)["raw/bad.tif"]["error"] and not table(job)["raw/bad.tif"]["objects"]
    assert not (job.path / "clean/a.zarr").exists() and (job.path / "pages/a.html").exists()

    (job.path / "raw/bad.tif").unlink()
    acquire("b", 2)
    with monkeypatch.context() as patch:
        real = engine.map_unordered

        def killed_at_the_mask(*arguments):
            results = real(*arguments)
            yield next(results)
            if arguments[4].location.parent.name == "masks":
                os.kill(os.getpid(), signal.SIGTERM)
                signal.pause()
            yield from results

        patch.setattr(engine, "map_unordered", killed_at_the_mask)
        assert job.run() == 75
    assert (job.path / "clean/b.zarr").exists()

    old = table(job)["raw/a.tif"]["objects"]
    acquire("a", 3)
    kept = files(job.path / "objects")
    assert job.states() == {"raw/a.tif": "stale", "raw/b.tif": "done"}
    assert "rewritten" in job.errors["raw/a.tif"] and "--redo" in job.errors["raw/a.tif"]
    assert kept.items() <= files(job.path / "objects").items()
    assert table(job)["raw/a.tif"]["objects"] == ""
    assert job.states("--redo") == {"raw/a.tif": "done", "raw/b.tif": "finished"}
    check_row("a"), check_row("b")
    assert table(job)["raw/a.tif"]["objects"] != old
    page = (job.path / "tables/summary.html").read_text("utf-8")
    assert page.count('src="data:image/png') == 2

    before = table(job), files(job.path / "tubes")
    shutil.move(job.path / "raw/a.tif", tmp_path)
    assert job.states() == {"raw/b.tif": "finished"}
    assert table(job) == before[0] | {"raw/a.tif": before[0]["raw/a.tif"] | {"state": "archived"}}
    shutil.rmtree(job.path / "raw")
    assert job.states() == {} and len(table(job)) == 2
    assert files(job.path / "tubes") == before[1]


@pytest.mark.parametrize("change", ["model", "setting", "earlier setting"])
def test_a_change_is_seen_past_a_removed_intermediate(job, make_model, change):
    job.add("raw/a.tif")
    job.write(top=DENOISE)
    assert job.run() == 0
    assert job.states() == {"raw/a.tif": "finished"}
    if change == "model":
        make_model("yx", seed=1).save(job.path / "axons.sepdask")
    elif change == "setting":
        job.write(top=DENOISE, more="threshold = 0.4")
    else:
        job.write(top=DENOISE + 'dtype = "float32"')
    assert job.states() == {"raw/a.tif": "stale"}
    word = {"model": "model", "setting": "threshold", "earlier setting": "dtype"}[change]
    assert word in job.errors["raw/a.tif"]
    assert job.states("--redo") == {"raw/a.tif": "done"}
    assert job.states() == {"raw/a.tif": "finished"}
    assert not (job.path / "clean/a.zarr").exists()


def test_a_new_step_has_a_removed_intermediate_made_again(job):
    image = job.add("raw/a.tif")
    job.write(top=DENOISE)
    assert job.run() == 0
    mask = files(job.path / "out/a.ome.zarr/0")
    copy = '[[steps]]\nrun = "convert"\nimage = "clean/{name}.zarr"\nout = "copy/{name}.zarr"'
    job.write(top=DENOISE, more=copy)
    assert job.states() == {"raw/a.tif": "done"}
    assert np.array_equal(sd.open_image(job.path / "copy/a.zarr"), image)
    assert job.states() == {"raw/a.tif": "finished"}
    assert files(job.path / "out/a.ome.zarr/0") == mask
    assert not (job.path / "clean/a.zarr").exists()


def test_removing_an_intermediate_keeps_the_users_files(job):
    job.add("raw/a.tif")
    job.write(top=DENOISE.replace("keep = false", ""))
    assert job.run() == 0
    (notes := job.path / "clean/a.zarr/notes.txt").write_text("mine")
    job.write(top=DENOISE)
    for _ in range(2):
        assert job.states() == {"raw/a.tif": "finished"}
        assert list(notes.parent.iterdir()) == [notes]


def test_the_result_must_be_kept_and_a_foreign_table_too(job):
    job.add("raw/a.tif")
    job.write(more="keep = false")
    assert job.run() == 2 and "last output" in job.err
    (job.path / "animals.csv").write_text("input,state\n1,asleep\n")
    job.write(top='summary = "animals.csv"')
    assert job.run() == 2 and "never replaced" in job.err
    assert not (job.path / "out").exists()


def test_a_name_stays_text_in_the_summary(job):
    job.add("raw/<b>;=1+1.tif")
    job.write(top='summary = "s.csv"')
    assert job.run() == 0
    assert list(table(job, "s.csv")) == ["raw/<b>;'=1+1.tif"]
    assert "raw/&lt;b&gt;" in (job.path / "s.html").read_text("utf-8")


def test_the_fields_of_a_plate_run_side_by_side(job):
    plate = zarr.open_group(job.path / "plate.zarr", mode="w")
    wells = [f"{row}/{column}" for row in "AB" for column in (1, 2)]
    plate.attrs["ome"] = {"version": "0.5", "plate": {"wells": [{"path": w} for w in wells]}}
    for number, well in enumerate(wells):
        group = plate.create_group(well)
        group.attrs["ome"] = {"version": "0.5", "well": {"images": [{"path": f} for f in "01"]}}
        for field in (0, 1):
            dots = np.zeros((8, 20), "u1")
            dots[4, : 2 * (2 * number + field) : 2] = 1
            sd.convert(dots, job.path / f"plate.zarr/{well}/{field}", labels=True)
    job.file.write_text(
        'version = 1\ninputs = "plate.zarr"\nsummary = "s.csv"\n'
        '[[steps]]\nrun = "objects"\nout = "out/{name}/{well}-{field}.zarr"'
    )
    assert set(job.states().values()) == {"done"} and "small inputs" in job.err
    rows = [(row["well"], row["field"], row["objects"]) for row in table(job, "s.csv").values()]
    assert rows == [(wells[n // 2].replace("/", ""), str(n % 2), str(n)) for n in range(8)]
    assert (job.path / "out/plate/B2-1.zarr").exists()
    assert set(job.states().values()) == {"finished"}


def test_the_positions_of_a_file_get_their_own_names(job):
    (job.path / "raw").mkdir()
    with tifffile.TiffWriter(job.path / "raw/scan.ome.tif") as file:
        for value in (3, 4):
            file.write(np.full((8, 8), value, "u1"))
    job.file.write_text(
        'version = 1\ninputs = "raw/*"\n[[steps]]\nrun = "convert"\nout = "{name}.zarr"'
    )
    assert job.states() == {"raw/scan.ome.tif/0": "done", "raw/scan.ome.tif/1": "done"}
    assert sd.open_image(job.path / "scan_1.zarr").max() == 4


@pytest.mark.parametrize("is_arriving", [False, True])
def test_by_default_a_fresh_input_is_watched_for_a_while(job, monkeypatch, is_arriving):
    def sleep(seconds):
        waits.append(seconds)
        if is_arriving:
            time.sleep(0.02)
            job.add("raw/scan/2.tif")

    waits = []
    monkeypatch.setattr(arrival, "QUIET_SECONDS", 600)
    monkeypatch.setattr(
        "sepdask.batch.runner.time", type("Clock", (), {"time": time.time, "sleep": sleep})
    )
    job.add("raw/scan/0.tif"), job.add("raw/scan/1.tif")
    job.write("raw/*")
    assert job.states("--dry-run") == {"raw/scan": "new"}
    assert job.states() == {"raw/scan": "waiting" if is_arriving else "done"}
    assert len(waits) == 1 and 500 < waits[0] <= 600
    assert (job.path / "out").exists() != is_arriving


@pytest.mark.parametrize(
    "location", ["d/*.tif", "d/{a,b}.tif", "d/a.tif/0", "d/a.tif/partial", "d"]
)
def test_the_last_change_of_a_part_is_that_of_its_files(job, location):
    job.add("d/b.tif"), job.add("d/a.tif")
    assert arrival.last_change(f"{job.path}/{location}") == (job.path / "d/a.tif").stat().st_ctime
    assert arrival.last_change(f"{job.path}/d/absent.tif") == 0


def test_a_stored_receipt_keeps_an_archived_inputs_numbers(job):
    job.add("raw/a.tif")
    job.write(top='summary = "summary.csv"')
    assert job.run() == 0
    fixture = Path(__file__).parents[1] / "fixtures/job_v1/receipt.json"
    shutil.copy(fixture, job.path / "out/a.ome.zarr" / RECEIPT)
    (job.path / "raw/a.tif").rename(job.path / "raw/b.tif")
    assert job.run() == 0
    row = table(job, "summary.csv")["/study/raw/a.ome.tif"]
    assert (row["state"], row["objects"], row["branch_points"]) == ("archived", "38", "11")


def test_a_table_that_is_asked_for_after_its_input_was_removed_is_not_left_out(job):
    job.add("raw/a.tif")
    counting = 'keep = false\n[[steps]]\nrun = "objects"\nout = "objects/{name}.zarr"\n'
    job.write(more=counting)
    assert job.states() == {"raw/a.tif": "done"}
    job.write(more=counting + 'table = "{name}.csv"\n')
    assert job.states() == {"raw/a.tif": "stale"}
    assert "its table is new" in job.errors["raw/a.tif"]
    assert job.states("--redo") == {"raw/a.tif": "done"}
    (job.path / "a.csv").rename(job.path / "published.csv")
    assert job.states() == {"raw/a.tif": "finished"}
