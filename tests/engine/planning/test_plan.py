import dataclasses
import json
import math
import re

import numpy as np
import pytest
import zarr

import sepdask as sd
from sepdask.geometry import Grid


def empty_store(path, shape, chunks):
    zarr.create_array(path, shape=shape, chunks=chunks, dtype="uint16")
    return path


@pytest.fixture
def plan_for(tmp_path, make_model):
    def plan(image, **options):
        return sd.segment(image, make_model(size=13), tmp_path / "out", dry_run=True, **options)

    return plan


def test_the_plan_describes_the_job_that_then_runs(tmp_path, make_model):
    image = np.random.default_rng(0).integers(0, 100, (40, 600, 300), np.uint8)
    options = {"chunk": (8, 50, 50), "shard": (24, 200, 100), "block": (24, 400, 100)}
    out, model = tmp_path / "out", make_model()
    plan = sd.segment(image, model, out, dry_run=True, **options)
    assert isinstance(plan, sd.Plan)
    assert list(tmp_path.iterdir()) == []
    report = sd.segment(image, model, out, **options)
    assert (plan.block, sum(plan.block_counts.values())) == (report.block, report.blocks)
    assert len(plan.blocks) > 1
    sizes = [path.stat().st_size for path in out.rglob("*") if path.is_file()]
    assert 0.9 * plan.output_files < len(sizes) <= plan.output_files
    assert 0.3 * plan.output_bytes < sum(sizes) <= plan.output_bytes
    read = sum(box.grown((2, 2, 2), image.shape).size for box in Grid(image.shape, plan.block))
    assert plan.halo_overhead == read / image.size
    assert plan.core_hours > 0
    assert json.loads(json.dumps(dataclasses.asdict(plan)))["block"] == [24, 400, 100]
    assert "12 of 24 x 400 x 100" in str(plan)


def test_two_terabytes_make_few_files_and_fit_the_budget(tmp_path, plan_for):
    plan = plan_for(empty_store(tmp_path / "in", (10_000,) * 3, (64,) * 3), memory="1GiB")
    assert plan.output_files < 200_000
    assert plan.worker_memory <= 0.8 * 2**30
    assert plan.advice == (
        "Every sample of the image was constant, so the time is that for noise.",
    )


def test_whole_planes_bring_advice_to_convert(tmp_path, plan_for):
    plan = plan_for(
        empty_store(tmp_path / "in", (2000, 8192, 8192), (1, 8192, 8192)), memory="2GiB"
    )
    assert plan.decode_overhead > 3
    assert "convert the input to zarr with cubic chunks" in str(plan)
    assert plan.worker_memory > 2 * (math.prod(plan.block) + 8192**2)


def test_a_wasteful_block_is_not_blamed_on_the_input(tmp_path, plan_for):
    plan = plan_for(empty_store(tmp_path / "in", (512,) * 3, (128,) * 3), block=128)
    assert plan.decode_overhead == (10 / 4) ** 3
    assert "would decode less" in str(plan)
    assert "convert" not in str(plan)


@pytest.mark.parametrize(
    ("chunks", "options", "remedy"),
    [
        ((64, 64, 64), {"block": 1024}, "smaller --block"),
        ((64, 64, 64), {"shard": 512}, "--shard below 512"),
        ((1, 8192, 8192), {}, "convert the input"),
    ],
)
def test_a_refusal_names_a_budget_that_works(
    tmp_path, make_model, plan_for, chunks, options, remedy
):
    image = empty_store(tmp_path / "in", (1024, 8192, 8192), chunks)
    with pytest.raises(sd.InputError, match=remedy) as refusal:
        sd.segment(image, make_model(size=13), tmp_path / "out", memory="600MiB", **options)
    assert not (tmp_path / "out").exists()
    enough = int(re.search(r"at least (\d+)MiB", str(refusal.value))[1])
    assert plan_for(image, memory=f"{enough}MiB", **options).worker_memory > 600 * 2**20
    with pytest.raises(sd.InputError, match="too little memory"):
        plan_for(image, memory=f"{enough - 65}MiB", **options)


def test_timing_sees_only_busy_voxels(plan_for, monkeypatch):
    image = np.zeros((128, 256, 512), np.float32)
    image[:, :128, 128:256] = np.random.default_rng(0).uniform(1, 100, (128,) * 3)
    image[0, 0, 128] = np.nan
    seen, classify = [], sd.Model.classify

    def spy(self, data, region, **options):
        seen.append((np.count_nonzero(data) / data.size, options["keep"]))
        return classify(self, data, region, **options)

    monkeypatch.setattr(sd.Model, "classify", spy)
    mask = np.zeros(image.shape, bool)
    mask[-1, -1, -1] = True
    assert plan_for(image, mask=mask).advice == ()
    assert len(seen) > 1
    assert all(busy > 0.99 and keep is None for busy, keep in seen)
