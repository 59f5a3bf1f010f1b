"""Open a sparse store of 2 TB in real napari, and paint in it: time, responsiveness and memory.

    xvfb-run -a -s "-screen 0 1400x900x24" python -m benchmarks.viewer.painting [--network]

It fails if the memory passes 1.5 GiB. Times depend on the machine, so they are only printed.
"""

import resource
import sys
import tempfile
import time
from contextlib import chdir

import numpy as np
from qtpy.QtCore import QTimer

from benchmarks.common import hardware, spread, timed
from benchmarks.viewer.desktop import Desktop
from benchmarks.viewer.stores import sparse_store, specimen
from sepdask.viewer.reader import layer_data
from sepdask.viewer.window import add_layers

SHAPE, CORNER, SPECIMEN = (4096, 16384, 16384), np.array([3008, 12800, 14336]), (64, 640, 640)
MAX_GIB = 1.5


def answer_to(window, value, y):
    """Seconds from a stroke's end until its prediction is drawn, CPU seconds, and the longest
    that the window's events waited meanwhile."""
    old, ticks = window.session.preview, []
    window.painting.choose(value)
    window.drag(*CORNER[1:] + np.array([(y, 280), (y, 296)]))
    cpu, timer = time.process_time(), QTimer(interval=5)
    timer.timeout.connect(lambda: ticks.append(time.perf_counter()))
    timer.start()

    def is_new():
        new = window.session.preview
        return new and new.is_complete and (old is None or new.model is not old.model)

    window.until(is_new)
    window.until_said("Up to date")
    window.repaint()
    now = time.perf_counter()
    timer.stop()
    return (
        now - window.released,
        time.process_time() - cpu,
        np.diff([window.released, *ticks, now]).max(),
    )


def report(name, answers):
    seconds, cpu, waits = np.transpose(answers)
    print(
        f"{name}: {spread(seconds, '.2f')} s; CPU {spread(cpu, '.2f')} s; "
        f"the window waited at most {waits.max():.2f} s"
    )


def measure():
    image = specimen(SPECIMEN)[0]
    stores = {n: sparse_store(f"{n}.ome.zarr", SHAPE, CORNER, image, levels=n) for n in (1, 7)}
    del image
    window, seconds = timed(Desktop)
    print(f"{hardware()}\nnapari's empty window, after the imports: {seconds:.1f} s")
    for levels, store in stores.items():
        window.viewer.layers.clear()
        started, cpu = time.perf_counter(), time.process_time()
        add_layers(window.viewer, layer_data([store], {}))
        window.repaint()
        seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
        print(f"Open and draw 2.2 TB, levels: {levels}: {seconds:.2f} s; CPU {cpu:.2f} s")
    window.click(window.widget.start)
    window.look(CORNER + np.array(SPECIMEN) // 2, zoom=window.viewer.canvas.size[1] / 520)
    window.paint(2, [CORNER[1:] + 352])
    report("First stroke to prediction", [answer_to(window, 1, 320)])
    print(f"The view: {window.session.preview.box.shape} voxels")
    strokes = [(2, 288), (1, 306), (2, 352), (1, 370), (2, 224), (1, 242)]
    report("Stroke to prediction", [answer_to(window, *stroke) for stroke in strokes])
    if "--network" in sys.argv:
        window.click(window.painting.network)
        _, seconds = timed(lambda: window.until(lambda: window.session.job is None))
        print(f"Train network: {seconds:.1f} s")
        window.settle()
        report("With the network", [answer_to(window, 1, y) for y in (256, 384)])
        window.click(window.painting.quick)
        window.settle()
    window.viewer.reset_view()
    window.paint(1, [(1000, 1000), (15000, 2000), (15000, 12000)])
    window.settle()
    window.close()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        peak = measure()
    print(f"Peak memory, with a stroke across the whole store at the end: {peak:.2f} GiB")
    sys.exit(peak > MAX_GIB)
