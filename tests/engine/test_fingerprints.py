import json
import os
import re
import shutil
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr

import sepdask as sd
from sepdask.cluster.connect import connect
from sepdask.engine import run
from sepdask.errors import JobError, OutputExistsError
from sepdask.io.image.image import Image
from sepdask.io.readers.zarr import versions

VALUES = np.full((4, 8, 8), 7, "u1")
LAYOUT = {"shard": (1, 8, 8), "block": (1, 8, 8)}
LONG_AGO = (10**18, 10**18)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect() as client, client.as_current():
        yield client


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def web(tmp_path):
    pytest.importorskip("aiohttp")

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write(name, values=VALUES):
    if name.endswith(".zarr"):
        form = 2 if name.startswith("v2") else 3
        zarr.create_array(name, data=values, chunks=(1, 8, 8), zarr_format=form, overwrite=True)
    elif name.endswith(".tif"):
        tifffile.imwrite(name, values, photometric="minisblack")
    elif name.endswith(".h5"):
        with h5py.File(name, "w") as file:
            file["raw"] = values
    elif name.endswith(".npy"):
        np.save(name, values)
    else:
        Path(name).mkdir(exist_ok=True)
        for z, plane in enumerate(values):
            tifffile.imwrite(f"{name}/{z}.tif", plane)
    return name


def aged(name):
    for path in (Path(name), *Path(name).rglob("*")):
        os.utime(path, ns=LONG_AGO)
    return name


def change_during_job(monkeypatch, change, *, when="before"):
    """Call ``change`` once, just before or after the first stage's blocks are computed."""
    stage, pending = run._run_stage, [change]

    def changing(*arguments):
        if when == "before" and pending:
            pending.pop()()
        stage(*arguments)
        if pending:
            pending.pop()()

    monkeypatch.setattr(run, "_run_stage", changing)


def refused_in_words(reason, action, kind=OutputExistsError):
    with pytest.raises(kind, match=reason) as refusal:
        action()
    assert not re.search(r"[0-9a-f]{8}", str(refusal.value).replace(str(Path.cwd()), ""))


def is_finished(out):
    return zarr.open_group(out, mode="r").attrs["sepdask"]["complete"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("a.zarr", "chunk files were rewritten"),
        ("v2.zarr", "chunk files were rewritten"),
        ("a.tif", "the file was rewritten"),
        ("a.h5", "the file was rewritten"),
        ("a.npy", "the file was rewritten"),
        ("slices", "slices were added, removed, renamed or rewritten"),
    ],
)
def test_a_rewritten_input_is_named_and_never_finishes(name, reason, monkeypatch):
    aged(write(name))
    change_during_job(monkeypatch, lambda: write(name, VALUES + 1), when="after")
    convert = partial(sd.convert, name, "out", **LAYOUT)
    refused_in_words(f"changed while it was being read.*{reason}", convert, JobError)
    assert not is_finished("out")
    refused_in_words(f"its image pixels have changed \\({reason}", convert)
    convert(overwrite=True)
    np.testing.assert_array_equal(sd.open_image("out"), VALUES + 1)


@pytest.mark.parametrize("place", ["folder", "large folder", "web", "caller's store"])
def test_zeros_for_vanished_chunks_are_not_kept_once_they_return(place, monkeypatch, request):
    image = aged(write("a.zarr"))
    if place == "large folder":
        monkeypatch.setattr(versions, "MAX_FILES", 1)
    if place == "web":
        image = f"{request.getfixturevalue('web')}/a.zarr"
    if place == "caller's store":
        image = zarr.open_array(f"{request.getfixturevalue('web')}/a.zarr", mode="r")
    change_during_job(monkeypatch, lambda: Path("a.zarr/c").rename("away"))
    with pytest.raises(JobError, match="changed while it was being read"):
        sd.convert(image, "out", **LAYOUT)
    Path("away").rename("a.zarr/c")
    sd.convert(image, "out", **LAYOUT)
    np.testing.assert_array_equal(sd.open_image("out"), VALUES)


@pytest.mark.parametrize("z", range(4))
def test_a_chunk_outside_the_sample_is_checked_as_it_is_read(z, monkeypatch):
    monkeypatch.setattr(versions, "MAX_FILES", 1)
    aged(write("a.zarr"))
    change_during_job(monkeypatch, Path(f"a.zarr/c/{z}/0/0").unlink)
    with pytest.raises(JobError, match="changed while it was being read"):
        sd.convert("a.zarr", "out", **LAYOUT)


def test_a_chunk_that_is_away_only_while_it_is_read_fails_the_job(monkeypatch):
    write("a.zarr")
    read, chunk = Image.read, Path("a.zarr/c/2/0/0")

    def flickering(self, region, **options):
        if region.start[0] != 2:
            return read(self, region, **options)
        chunk.rename("away")
        try:
            return read(self, region, **options)
        finally:
            Path("away").rename(chunk)

    monkeypatch.setattr(Image, "read", flickering)
    with pytest.raises(JobError, match="the chunk c/2/0/0 was deleted"):
        sd.convert("a.zarr", "out", **LAYOUT)


def test_a_slice_that_arrives_during_the_job(monkeypatch):
    write("slices")
    change_during_job(monkeypatch, lambda: tifffile.imwrite("slices/4.tif", VALUES[0]))
    with pytest.raises(JobError, match="shape was 4 x 8 x 8 and is now 5 x 8 x 8"):
        sd.convert("slices", "out")


def test_a_coarse_mask_and_a_model_are_inputs_too(make_model, monkeypatch):
    zarr.create_array("mask.zarr", data=np.ones((2, 4, 4), "u1"), chunks=(1, 4, 4))
    segment = partial(sd.segment, VALUES, out="out", mask="mask.zarr")
    segment(make_model())
    refused_in_words("model was replaced by a different one", partial(segment, make_model(seed=1)))
    Path("mask.zarr/c/1/0/0").unlink()
    refused_in_words("mask pixels .* went from 2 to 1", partial(segment, make_model()))
    change_during_job(monkeypatch, Path("mask.zarr/c/0/0/0").unlink, when="after")
    with pytest.raises(JobError, match=r"mask\.zarr changed"):
        segment(make_model(), out="other")


@pytest.mark.parametrize(("zarr_format", "most"), [(3, 2**16), (3, 2), (2, 2)])
def test_a_small_specimen_in_a_huge_store_is_covered(zarr_format, most, monkeypatch):
    monkeypatch.setattr(versions, "MAX_FILES", most)
    store = zarr.create_array(
        "a.zarr", shape=(2**14,) * 3, chunks=(4,) * 3, dtype="u1", zarr_format=zarr_format
    )
    box = np.s_[5000:5008, 7000:7008, 9000:9008]
    store[box] = 1
    convert = partial(sd.convert, aged("a.zarr"), "out", region=box)
    convert()
    assert convert().voxels == 0
    store[box] = 2
    refused_in_words("chunk files were rewritten", convert)


def test_each_store_of_separate_channels_is_watched(monkeypatch):
    aged(write("brain_c0.zarr")), aged(write("brain_c1.zarr"))
    change_during_job(monkeypatch, Path("brain_c1.zarr/c/3/0/0").unlink)
    convert = partial(sd.convert, "brain_c{0,1}.zarr", "out", **LAYOUT)
    refused_in_words(r"brain_c1\.zarr changed while", convert, JobError)
    refused_in_words("went from 4 to 3", convert)


def test_a_corrected_voxel_size_is_a_change(monkeypatch):
    coords = {a: (a, np.arange(n) / 2) for a, n in zip("zyx", VALUES.shape, strict=True)}
    xr.Dataset({"v": (tuple("zyx"), VALUES)}, coords).to_zarr("a.zarr", zarr_format=2)
    z = zarr.open_array("a.zarr/z", mode="r+")
    change_during_job(monkeypatch, lambda: z.set_basic_selection(..., np.arange(4) * 4.0))
    convert, reason = partial(sd.convert, "a.zarr/v", "out"), "voxel size was z=0.5.* is now z=4"
    refused_in_words(reason, convert, JobError)
    refused_in_words(reason, convert)


@pytest.mark.parametrize("job", ["tiff", "evaluate"])
def test_jobs_outside_the_engine_notice_too(job, monkeypatch):
    read = Image.read
    write("slices")

    def then_add_a_slice(*arguments, **options):
        if job == "tiff" or threading.current_thread() is not threading.main_thread():
            tifffile.imwrite("slices/4.tif", VALUES[0])
        return read(*arguments, **options)

    monkeypatch.setattr(Image, "read", then_add_a_slice)
    with pytest.raises(JobError, match="changed while it was being read"):
        sd.convert("slices", "out.ome.tif") if job == "tiff" else sd.evaluate("slices", VALUES)
    assert list(Path().iterdir()) == [Path("slices")]


@pytest.mark.parametrize(("stored", "declared"), ["/.", "./"])
@pytest.mark.parametrize("place", ["folder", "web"])
def test_chunks_under_the_other_separator_are_read(stored, declared, place, request):
    def create(name, separator):
        encoding = {"name": "v2", "separator": separator}
        zarr.create_array(
            name, data=VALUES, chunks=(2, 4, 4), zarr_format=2, chunk_key_encoding=encoding
        )

    create("a.zarr", stored), create("b.zarr", declared)
    shutil.copy("b.zarr/.zarray", "a.zarr")
    image = "a.zarr" if place == "folder" else f"{request.getfixturevalue('web')}/a.zarr"
    np.testing.assert_array_equal(sd.open_image(image), VALUES)
    shutil.copytree("a.zarr", "b.zarr", dirs_exist_ok=True)
    with pytest.raises(sd.InputError, match="both in nested folders"):
        sd.open_image("b.zarr")


@pytest.fixture
def first_release(tmp_path):
    """Inputs in ``in``, and what the first release made of them in ``done`` and ``begun``."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "fixtures/stored_inputs_v1.zip") as archive:
        for name in archive.namelist():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(archive.read(name).replace(b"FOLDER", bytes(Path.cwd())))
    aged("in")


@pytest.mark.filterwarnings("ignore:.*tangles")
@pytest.mark.usefixtures("first_release")
def test_finished_outputs_of_the_first_release_stay_finished():
    for image in Path("in").iterdir():
        assert sd.convert(image, f"done/{image.stem}").voxels == 0
    assert sd.measure_tubes("in/placed.tif", "done/tubes", regions="in/plain.zarr").voxels == 0
    assert sd.label_objects("in/xarray.zarr", "done/objects").voxels == 0
    convert = partial(sd.convert, "in/plain.zarr", "done/plain")
    refused_in_words("voxel size was not given", partial(convert, voxel_size=(2, 1, 1)))
    zarr.open_array("in/plain.zarr")[0] = 3
    refused_in_words("pixels have changed", convert)


@pytest.mark.usefixtures("first_release")
def test_unfinished_outputs_of_the_first_release_resume_or_are_refused():
    for image in map(Path, ("in/plain.zarr", "in/placed.tif")):
        assert sd.convert(image, f"begun/{image.stem}").blocks_skipped == 1
        np.testing.assert_array_equal(sd.open_image(f"begun/{image.stem}"), sd.open_image(image))
    # Its pyramid was begun for cubic voxels.
    refused_in_words(
        "voxel size.*--overwrite", partial(sd.convert, "in/xarray.zarr", "begun/xarray")
    )


def test_units_and_names_that_the_first_release_missed_leave_its_output_finished():
    metadata = {"axes": "YX", "Channel": {"Name": "GFP"}, "PhysicalSizeX": 2, "PhysicalSizeY": 2}
    tifffile.imwrite("a.ome.tif", np.ones((8, 8), np.uint8), metadata=metadata)
    root = sd.convert("a.ome.tif", "out").output / "zarr.json"
    document = json.loads(root.read_text())
    job = document["attributes"]["sepdask"]["job"]
    assert job["channel_names"] == ["GFP"]
    job["channel_names"] = None
    del job["image"]["geometry_from"], job["image"]["units"]["x"]
    root.write_text(json.dumps(document))
    assert sd.convert("a.ome.tif", "out").voxels == 0
    job["image"]["units"]["y"] = "meter"
    root.write_text(json.dumps(document))
    refused_in_words("unit was y=meter", partial(sd.convert, "a.ome.tif", "out"))
