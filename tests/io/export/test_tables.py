"""A table replaces only the one that its own output wrote."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest

import sepdask as sd
from sepdask.cluster.connect import connect
from sepdask.errors import JobError, OutputExistsError
from sepdask.io.export.tables import TableFile

THREE, FIVE = np.eye(3, dtype="u1"), np.eye(5, dtype="u1")


@pytest.fixture(scope="module")
def client():
    with connect() as threads:
        yield threads


@pytest.fixture
def objects(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda mask, out="out", **options: sd.label_objects(mask, out, client=client, **options)


def rows(path):
    return len(Path(path).read_text().splitlines()) - 1


def drop_notes():
    """Make the output as the first release left it."""
    root = json.loads(Path("out/zarr.json").read_text())
    for name in ("doubts", "tables"):
        root["attributes"]["sepdask"].pop(name, None)
    Path("out/zarr.json").write_text(json.dumps(root))


def test_its_folder_is_made_and_its_own_job_replaces_it(objects):
    objects(THREE, table="new/folder/a.csv", dry_run=True)
    assert not Path("new").exists()
    objects(THREE, table="new/folder/a.csv")
    objects(THREE, table="new/folder/a.csv")
    objects(FIVE, overwrite=True)
    objects(FIVE, table="new/folder/a.csv")
    assert rows("new/folder/a.csv") == 5


@pytest.mark.parametrize("overwrite", [False, True])
def test_foreign_and_edited_tables_stay(objects, overwrite):
    objects(THREE, table="edited.csv")
    objects(FIVE, "other", table="other.csv")
    Path("edited.csv").write_text(Path("edited.csv").read_text() + "checked by eye\n")
    Path("animals.csv").write_text("animal,weight\n1,22\n")
    before = {path: path.read_bytes() for path in Path().glob("*.csv*")}
    for table in before:
        for out in ("out", "new"):
            with pytest.raises(OutputExistsError, match="not this job's table"):
                objects(THREE, out, table=table, overwrite=overwrite)
    assert {path: path.read_bytes() for path in Path().glob("*.csv*")} == before
    assert not Path("new").exists()


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_without_notes_a_table_is_known_by_its_rows_or_else_kept_aside(objects, name):
    if name.endswith("parquet"):
        pytest.importorskip("pyarrow")
    objects(THREE, table=name)
    first = Path(name).read_bytes()
    drop_notes()
    objects(THREE, table=name)
    drop_notes()
    objects(FIVE, table=name, overwrite=True)
    assert Path(name.replace("a.", "a.old1.")).read_bytes() == first != Path(name).read_bytes()


def test_a_full_disk_names_the_table_and_keeps_the_old_one(objects, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    objects(THREE, table="a.csv")
    with monkeypatch.context() as patch, pytest.raises(JobError, match=r"a\.csv .*No space left"):
        patch.setattr(TableFile, "_write_csv", fill)
        objects(FIVE, table="a.csv", overwrite=True)
    assert rows("a.csv") == 3
    objects(FIVE, table="a.csv")
    assert rows("a.csv") == 5


def test_a_doubt_about_the_finished_result_is_kept_and_shown(objects, run):
    with pytest.warns(sd.SepdaskWarning):
        [doubt] = objects(THREE, label=1, min_size=9).doubts
    assert f"Doubt:      {doubt}" in run("info", "out")[1]
    assert doubt in sd.write_report("out", "report.html").read_text()
