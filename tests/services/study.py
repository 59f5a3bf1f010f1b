"""A user's folder, with an image, a model and a copy of deploy/."""

import os
import re
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import zarr

import sepdask as sd

SHARDS = 32
# Loaded by each worker. While the file "slow" exists, a job is sure to be caught midway.
_BRAKE = """
import os, time
from distributed import WorkerPlugin

class Brake(WorkerPlugin):
    def transition(self, key, start, finish, **_):
        if finish == "executing" and os.path.exists(os.environ["BRAKE"]):
            time.sleep(0.8)

async def dask_setup(worker):
    await worker.plugin_add(Brake(), name="brake")
"""


class Study:
    def __init__(self, parent, model):
        self.folder = parent / "Zoë's $(study) 1"
        shutil.copytree(Path(__file__).parents[2] / "deploy", self.folder / "deploy")
        image = np.random.default_rng(0).integers(0, 100, (32, 64, 64), np.uint8)
        zarr.create_array(
            self.folder / "images/brain.zarr",
            data=image,
            chunks=(16, 16, 16),
            dimension_names="zyx",
        )
        model.save(self.folder / "model.sepdask")
        self.out, self._local = self.folder / "masks/brain.ome.zarr", parent / "local.ome.zarr"
        sd.segment(self.folder / "images/brain.zarr", model, self._local)
        self.brake = parent / "slow"
        (parent / "brake.py").write_text(_BRAKE)
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "DASK_DISTRIBUTED__WORKER__PRELOAD": repr([str(parent / "brake.py")]),
            "BRAKE": str(self.brake),
        }

    def job_file(self, example, **cluster):
        """An example with small blocks, and some of its cluster's values changed."""
        text = (self.folder / "deploy" / example).read_text()
        for key, value in cluster.items():
            text, count = re.subn(rf"(?m)^(# )?{key} = .*", f"{key} = {value!r}", text)
            assert count == 1
        shapes = "".join(f"{key} = [16, 16, 16]\n" for key in ("chunk", "shard", "block"))
        (self.folder / "my job.toml").write_text(text + shapes)
        return "my job.toml"

    def shards_done(self):
        return len(list(self.out.glob("sepdask/segment/c.*.0.0")))

    def assert_equal_to_local(self):
        assert self.shards_done() == SHARDS
        sd.open_image(self.out)  # which refuses an unfinished output
        for path in ("0", "labels/segmentation/0"):
            expected = zarr.open_array(self._local / path)[:]
            assert expected.min() < expected.max()
            np.testing.assert_array_equal(zarr.open_array(self.out / path)[:], expected)


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)
    return result
