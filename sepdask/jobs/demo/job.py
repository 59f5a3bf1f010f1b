"""The whole job on synthetic vessels: train, segment, score and draw."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import zarr

from sepdask.cluster.connect import check_cluster, connect
from sepdask.cluster.resources import usable_cores
from sepdask.engine.replacement import remove_output
from sepdask.errors import InputError, OutputExistsError
from sepdask.io.image.opening import open_image
from sepdask.io.output.folder import OutputFolder
from sepdask.jobs.demo.phantom import vessel_phantom
from sepdask.jobs.evaluate.metrics import Scores
from sepdask.jobs.evaluate.spec import evaluate
from sepdask.jobs.segment.spec import segment
from sepdask.jobs.train.spec import train
from sepdask.report.comparison import save_comparison

_TRAINING_SHAPE, _TEST_SHAPE = (64, 96, 96), (128, 256, 256)
_BLOCK = (64, 128, 128)
_STEPS = 300  # fewer than the default, which these vessels do not need
_MAX_WORKERS = 4  # more would spend longer starting than working

_IMAGE, _TRUTH = "synthetic-vessels.zarr", "synthetic-truth.zarr"
_MODEL, _OUTPUT, _PICTURE = "vessels.sepdask", "segmented.ome.zarr", "result.png"
_PRODUCTS = (_IMAGE, _TRUTH, _MODEL, _OUTPUT, _PICTURE)
_MARKER = ".sepdask-demo"


@dataclass(frozen=True)
class DemoResult:
    scores: Scores
    voxels_per_second: float
    workers: int
    model: Path
    output: Path
    picture: Path


def run_demo(
    folder: Path, *, workers: int | None = None, say: Callable[[str], None] = print
) -> DemoResult:
    """Run in ``folder``, replacing only what an earlier demo wrote there."""
    workers = min(usable_cores(), _MAX_WORKERS) if workers is None else workers
    check_cluster(None, workers=workers, scheduler=None, memory=None)
    _claim(folder)
    say("Making two synthetic volumes of noisy vessels")
    example, labels = vessel_phantom(_TRAINING_SHAPE, seed=1)
    image, truth = vessel_phantom(_TEST_SHAPE, seed=2)
    for name, volume in ((_IMAGE, image), (_TRUTH, truth)):
        zarr.create_array(folder / name, data=volume, chunks=(64, 64, 64), dimension_names="zyx")
    with connect(workers=workers) as client:
        say("Training a multi-scale network of separable filters on the first")
        model = train(example, labels, steps=_STEPS, client=client, progress=True)
        model.save(folder / _MODEL)
        say("Segmenting the second, zarr to zarr, on a local Dask cluster")
        with tempfile.TemporaryDirectory() as scratch:  # so that throughput leaves out compiling
            segment(example, model, Path(scratch, _OUTPUT), block=32, client=client)
        report = segment(
            folder / _IMAGE, model, folder / _OUTPUT, block=_BLOCK, client=client, progress=True
        )
        scores = evaluate(folder / _OUTPUT, folder / _TRUTH, client=client)
    assert isinstance(scores, Scores)
    predicted = open_image(folder / _OUTPUT / "labels/segmentation").to_numpy()
    title = f"Synthetic vessels, not seen in training: F1 {scores.f1:.3f}"
    save_comparison(folder / _PICTURE, image, predicted, truth, title=title)
    paths = (folder / _MODEL, folder / _OUTPUT, folder / _PICTURE)
    return DemoResult(scores, report.voxels_per_second, workers, *paths)


def _claim(folder: Path) -> None:
    """Clear an earlier demo's products. The marker says that files of those names are ours."""
    present = [folder / name for name in _PRODUCTS if os.path.lexists(folder / name)]
    if present and not (folder / _MARKER).is_file():
        raise OutputExistsError(
            f"{present[0]} exists and is not from an earlier demo. Give the demo another folder."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARKER).write_text(f"sepdask demo replaces: {', '.join(_PRODUCTS)}\n")
    except OSError as error:
        raise InputError(f"The demo cannot write in {folder}: {error.strerror}.") from error
    for path in present:
        if path.is_dir() and not path.is_symlink():
            remove_output(OutputFolder.at(path))
        else:
            path.unlink()
