"""Planning, parts, racing runs, failing storage and stopping, through the public jobs."""

import errno
import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Status, get_worker

import sepdask as sd
from sepdask.cli import main
from sepdask.cluster.connect import connect
from sepdask.errors import JobError, without_credentials
from sepdask.io.output.local_folder import LocalFolder
from sepdask.jobs.denoise import settings as denoise_settings
from sepdask.jobs.segment.task import SegmentTask
from sepdask.models.denoising.dictionaries import KroneckerDictionary
from sepdask.models.denoising.noise import GaussianNoise
from sepdask.storage import retries

# Long enough for a second level, and so for a later stage.
IMAGE = np.random.default_rng(0).normal(50, 60, (16, 640)).astype(np.float32)
SHARD, N_SHARDS = (16, 64), 10
COMMAND = "segment in.zarr --model model --out out --shard 16,64"


@pytest.fixture(scope="module")
def client():
    with connect() as threads:
        yield threads


@pytest.fixture
def segment(client, make_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(retries, "PAUSES", (0.001, 0.002))
    zarr.create_array("in.zarr", data=IMAGE, chunks=(16, 32))
    make_model(axes="yx").save("model")

    def segment(image="in.zarr", out="out", **options):
        return sd.segment(image, "model", out, **{"shard": SHARD, "client": client} | options)

    segment(out="clean")
    return segment


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def recorded():
    return {int(path.name.split(".")[1]) for path in Path("out/sepdask/segment").glob("c.*.0")}


def command(line, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(line.split())
    return stopped.value.code, *capsys.readouterr()


def test_a_dry_run_writes_nothing_and_learns_nothing(segment, capsys, monkeypatch):
    monkeypatch.delattr(denoise_settings, "fit_dictionary")
    before = files("."), sorted(os.listdir())  # noqa: PTH208
    status, out, _ = command(f"{COMMAND} --block 16,128 --dry-run --json", capsys)
    assert (status, json.loads(out)["block_counts"]["segment"]) == (0, 5)
    assert json.loads(out)["core_hours"] > 0
    assert segment(out="clean", overwrite=True, dry_run=True).shard == SHARD
    status, out, _ = command("denoise in.zarr --out out --dry-run", capsys)
    assert (status, "core-" in out) == (0, True)
    assert (files("."), sorted(os.listdir())) == before  # noqa: PTH208
    with pytest.raises(sd.InputError, match="dry_run cannot be used without out"):
        sd.denoise(IMAGE, dry_run=True)


def test_a_budget_that_cannot_work_is_refused_before_learning_or_writing(segment, monkeypatch):
    monkeypatch.delattr(denoise_settings, "choose_noise")
    zarr.create_array("huge.zarr", shape=(2**15, 2**15), chunks=(512, 512), dtype="u2")
    options = {"out": "out", "block": 2**15, "memory": "1GiB"}
    for job in (partial(sd.segment, model="model"), sd.denoise):
        with pytest.raises(sd.InputError, match="too little memory"):
            job("huge.zarr", **options)
    assert not Path("out").exists()


@pytest.mark.parametrize("part", ["3/3", "-1/3", "0/0", "1", "a/b", (0, 3)])
def test_a_bad_part_is_refused(part):
    with pytest.raises(sd.InputError, match="I from 0"):
        sd.segment(IMAGE, "model", "out", part=part)
    with pytest.raises(sd.InputError, match="erase"):
        sd.denoise(IMAGE, out="out", part="0/2", overwrite=True)


def test_parts_run_in_any_order_with_any_blocks_and_a_last_run_completes(segment, capsys):
    report = segment(part="2/3", block=(16, 256))
    assert (recorded(), report.blocks, report.complete) == ({6, 7, 8, 9}, 2, False)
    assert segment(part="2/3").voxels == segment(part="0/50").voxels == 0
    status, out, _ = command(f"{COMMAND} --part 0/3", capsys)
    assert (status, "without --part" in out, recorded()) == (0, True, {0, 1, 2, 6, 7, 8, 9})
    assert not any(Path("out/sepdask/level1").glob("c.*"))
    with pytest.raises(sd.InputError, match="not finished"):
        sd.open_image("out")
    report = json.loads(command(f"{COMMAND} --json", capsys)[1])
    assert (report["voxels"], report["complete"], report["part"]) == (3 * 16 * 64, True, None)
    assert report["provenance"]["libraries"]["zarr"] == zarr.__version__
    assert report["provenance"]["job"]["model"] == sd.load("model").fingerprint()
    assert files("out") == files("clean")


@pytest.mark.parametrize("parts", [["0/3", "1/3", "2/3", "1/3"], [None] * 3])
def test_runs_that_create_the_output_at_one_moment_cooperate(segment, monkeypatch, parts):
    together, create = threading.Barrier(len(parts), timeout=60), LocalFolder.create

    def create_together(*arguments, **options):
        together.wait()
        return create(*arguments, **options)

    monkeypatch.setattr(LocalFolder, "create", create_together)
    monkeypatch.setattr(retries, "PAUSES", (0.02, 0.1, 0.5, 2))
    with ThreadPoolExecutor(len(parts)) as pool:
        list(pool.map(lambda part: segment(part=part), parts))
    assert segment().voxels == 0
    assert files("out") == files("clean")
    assert not any(Path().glob(".sepdask*"))


def test_the_loser_of_a_race_adopts_the_winners_findings_and_shards(segment, client, monkeypatch):
    atoms = KroneckerDictionary([[[1, 1], [1, -1]]] * 2)
    denoise = partial(sd.denoise, "in.zarr", out="out", dictionary=atoms, client=client)

    def estimate_slowly(*_):
        monkeypatch.setattr(denoise_settings, "choose_noise", lambda *_: GaussianNoise(60.0))
        denoise(part="0/2", block=SHARD)
        return GaussianNoise(55.0)

    monkeypatch.setattr(denoise_settings, "choose_noise", estimate_slowly)
    assert denoise(part="1/2").voxels == IMAGE.size // 2
    assert denoise().voxels == 0
    expected = sd.denoise(IMAGE, dictionary=atoms, sigma=60)
    np.testing.assert_array_equal(sd.open_image("out"), expected)


def test_a_file_that_another_run_sweeps_away_is_written_again(segment, monkeypatch):
    replace, swept = Path.replace, set()

    def sweep_first(draft, target):
        if "out" in target.parts and target not in swept:
            swept.add(target)
            draft.unlink()
        return replace(draft, target)

    monkeypatch.setattr(retries, "PAUSES", (0,) * 4)
    monkeypatch.setattr(Path, "replace", sweep_first)
    segment()
    assert len(swept) > N_SHARDS
    assert files("out") == files("clean")


@pytest.mark.parametrize(
    ("code", "failures", "tries"),
    [(errno.EIO, 2, 3), (errno.ESTALE, 9, 3), (errno.ENOSPC, 9, 1), (errno.EACCES, 9, 1)],
)
@pytest.mark.parametrize("path", ["in.zarr/c/0/19", "out/0/c/0/0/9"])
def test_only_errors_that_may_pass_are_retried(segment, monkeypatch, path, code, failures, tries):
    monkeypatch.setattr(SegmentTask, "needs_estimates", False)  # so that only tasks read
    segment(out="clean", overwrite=True)
    opened, real_open = [], Path.open

    def failing_open(self, mode="r", *arguments, **options):
        if path in str(self) and ("w" in mode or "in.zarr" in path):
            opened.append(self)
            if len(opened) <= failures:
                raise OSError(code, os.strerror(code))
        return real_open(self, mode, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", failing_open)
        if failures < tries:
            segment(block=SHARD)
        else:
            with pytest.raises(JobError, match=os.strerror(code)):
                segment(block=SHARD)
    assert len(opened) == tries
    segment()
    assert files("out") == files("clean")


def test_an_unreadable_chunk_costs_only_the_shards_that_need_it(segment, capsys):
    chunk = Path("in.zarr/c/0/4")  # the start of shard 2, and in the halo of shard 1
    whole, status = chunk.read_bytes(), chunk.stat()
    chunk.write_bytes(bytes(len(whole)))
    os.utime(chunk, ns=(status.st_atime_ns, status.st_mtime_ns))
    code, _, err = command(f"{COMMAND} --block 16,320", capsys)
    assert (code, err.count("in.zarr/c/0/4 is damaged")) == (1, 1)
    assert recorded() == set(range(N_SHARDS)) - {1, 2}
    chunk.write_bytes(whole)
    os.utime(chunk, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert segment().voxels == 2 * 16 * 64
    assert files("out/0") == files("clean/0")


@pytest.fixture
def server(tmp_path):
    """Serves the test's folder, but first answers with the statuses in ``faults[path]``."""
    pytest.importorskip("aiohttp")
    faults = {}

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            waiting = faults.get(self.path.partition("?")[0])
            return self.send_error(waiting.pop()) if waiting else super().do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{http.server_port}", faults
        http.shutdown()


def test_a_url_is_retried_and_its_credentials_are_never_shown(segment, server, capfd):
    host, faults = server
    faults |= {"/in.zarr/c/0/0": [503] * 3, "/in.zarr/c/0/19": [403] * 99, "/no": [403] * 99}
    with pytest.raises(JobError, match=f"1 shards.*\n.*http://{host}/in.zarr/c/0/19") as refused:
        segment(url := f"http://ada:hunter2@{host}/in.zarr", block=SHARD, progress=True)
    with pytest.raises(sd.InputError, match="403") as unopened:
        segment(url.replace("in.zarr", "no?token=hunter2"))
    faults.clear()
    segment(url.replace("ter2", "ter3"))
    assert files("out/0") == files("clean/0")
    shown = [line for e in (refused, unopened) for line in traceback.format_exception_only(e.value)]
    assert "hunter" not in "".join([*shown, *capfd.readouterr(), str(files("out"))])


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at s3://key:se/cr@t@bucket/a.zarr now", "at s3://bucket/a.zarr now"),
        ("'https://token@host/a?sig=1&b=2' failed", "'https://host/a?...' failed"),
        ("http://host:80/me@lab/a.zarr, why?", "http://host:80/me@lab/a.zarr, why?"),
    ],
)
def test_credentials_are_cut_from_urls(text, shown):
    assert without_credentials(text) == shown


def test_a_stopped_task_computes_no_further_shards(segment, client):
    release = threading.Event()
    threading.current_thread().release = release

    def stall(values):
        os.kill(os.getpid(), signal.SIGTERM)
        threading.main_thread().release.wait(60)
        return values

    with pytest.raises(sd.StoppedError):
        segment(da.from_array(IMAGE).map_blocks(stall, meta=IMAGE[:0]), block=IMAGE.shape)
    worker = client.cluster.workers[0]
    while any(task.state == "executing" for task in worker.state.tasks.values()):
        time.sleep(0.01)
    release.set()
    while worker.state.tasks:
        time.sleep(0.01)
    assert recorded() == set()


def test_a_block_is_run_again_if_its_worker_is_closing(segment, monkeypatch):
    closing = SimpleNamespace(
        state=SimpleNamespace(tasks={}), get_current_task=str, status=Status.closing
    )
    workers = [closing]
    monkeypatch.setattr(
        "distributed.get_worker", lambda: workers.pop() if workers else get_worker()
    )
    segment(block=IMAGE.shape)
    assert not workers
    assert files("out") == files("clean")


def test_a_signal_while_intensities_are_sampled_stops_the_job(segment, monkeypatch):
    monkeypatch.setattr(SegmentTask, "needs_estimates", True)
    monkeypatch.setattr(
        SegmentTask, "estimate", lambda *_, **__: signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(sd.StoppedError):
        segment()
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("stop", "busy"),
    [
        (signal.SIGTERM, "sepdask.models.denoising.denoiser.Denoiser.fill"),
        (signal.SIGINT, "sepdask.learn.dictionary.partitions.SummedRounds.improve"),
    ],
)
def test_a_signal_does_not_wait_for_a_block_or_for_learning(segment, stop, busy):
    script = f"""
        import pathlib, signal, threading, unittest.mock
        from sepdask.cli import main
        def for_ever(*_):
            pathlib.Path("busy").touch()
            threading.Event().wait()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        unittest.mock.patch("{busy}", for_ever).start()
        main("denoise in.zarr --out out --sigma 20 {{}}".split())
    """.format("--dictionary atoms" if stop == signal.SIGTERM else "")
    KroneckerDictionary([[[1, 1], [1, -1]]] * 2).save("atoms")
    arguments = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE) as job:
        try:
            while not Path("busy").exists() and job.poll() is None:
                time.sleep(0.01)
            job.send_signal(stop)
            errors = job.communicate(timeout=25)[1]  # Dask itself would wait for 30 s
        finally:
            job.kill()
    assert (job.returncode, b"Traceback" in errors) == (75, False), errors


def test_a_lost_shard_of_an_output_is_not_read_as_zeros(segment):
    mask = np.ones(IMAGE.shape, bool)
    mask[:, : SHARD[1]] = False
    segment(mask=mask)
    for image in ("out", "out/labels/segmentation"):
        assert not sd.open_image(image).values[..., : SHARD[1]].any()
        max(path for path in Path(image, "0/c").rglob("*") if path.is_file()).unlink()
        with pytest.raises(sd.SepdaskError, match=r"missing.*verify --repair"):
            sd.open_image(image).compute()


def test_a_damaged_root_is_pointed_to_repair(segment):
    Path("clean/zarr.json").write_bytes(b"")
    with pytest.raises(sd.InputError, match="verify --repair"):
        segment(out="clean")


def test_a_mask_that_is_short_only_in_z_is_refused(make_model, tmp_path):
    with pytest.raises(sd.InputError, match="cropped in z"):
        sd.segment(np.ones((50, 8, 8)), make_model(), tmp_path / "out", mask=np.ones((40, 8, 8)))


def test_leftovers_are_looked_for_only_beside_an_output_with_work_to_do(segment):
    segment(part="0/2")
    leftovers = [LocalFolder.at(name)._temporary("new") for name in ("out", "clean")]
    for path in leftovers:
        path.mkdir()
    segment()
    segment(out="clean")
    assert [path.exists() for path in leftovers] == [False, True]


def test_a_recorded_shard_that_was_purged_is_made_again_without_a_pyramid_too(segment):
    small = partial(segment, region=":,:128")
    small(part="0/2")
    Path("out/0/c/0/0/0").unlink()
    assert small().voxels == 16 * 128
    assert Path("out/0/c/0/0/0").exists()
