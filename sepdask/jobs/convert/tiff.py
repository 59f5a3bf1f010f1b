"""`convert` to one OME-TIFF file, which this process writes alone."""

import itertools
import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sepdask.cluster.progress import progress
from sepdask.engine.fingerprints import input_fingerprint, unchanged_inputs
from sepdask.engine.options import RunOptions
from sepdask.engine.run import JobReport
from sepdask.errors import InputError
from sepdask.io.export.tiff import check_replaceable, reading_boxes, write_ome_tiff
from sepdask.io.image.image import Image
from sepdask.io.output.folder import OutputFolder


def check_tiff_options(out: str | os.PathLike[str], **options: Any) -> None:
    if "://" in os.fspath(out).removeprefix("file://"):
        raise InputError("An OME-TIFF is written only to a path. Give one, and upload the file.")
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(
            f"{' and '.join(given)} cannot be used with OME-TIFF, which one process writes in one "
            "go, with no pyramid. Drop that, or write OME-Zarr."
        )


def convert_to_tiff(image: Image, place: OutputFolder, options: RunOptions) -> JobReport:
    overwrite, show = options.overwrite, options.progress
    started = time.perf_counter()
    path = Path(place.location)
    input_fingerprint(image, "image", place)  # which refuses an output that could harm the input
    if image.location is not None and path.match(os.path.realpath(image.location)):
        raise InputError(
            f"The output {path} matches {image.name}, so it would be one of the input's slices. "
            "Choose another place for the output."
        )
    check_replaceable(path, overwrite=overwrite)
    place.check_creatable()
    boxes = reading_boxes(image)
    count = image.n_frames * len(boxes)
    with progress("convert", count, show=show, unit="blocks") as advance, ExitStack() as reading:
        reading.enter_context(unchanged_inputs([image]))
        done = itertools.count(1)

        def after_box(boxes: int) -> None:
            advance(boxes)
            if next(done) == count:
                reading.close()  # checks the input before the file gets its name

        write_ome_tiff(image, path, after_box, overwrite=overwrite)
    return JobReport(
        output=path,
        voxels=image.n_frames * sum(box.size for box in boxes),
        seconds=time.perf_counter() - started,
        blocks=count,
        blocks_skipped=0,
        block=boxes.cell,
        part=None,
        complete=True,
    )
