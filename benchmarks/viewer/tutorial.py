"""Follow the tutorial in real napari, and save its pictures. `make screenshots` runs this.

A folder as the argument gets a picture of every other state too.
"""

import re
import shlex
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from PIL import Image

from sepdask.cli import main

DOCS = Path(__file__).resolve().parents[2] / "docs"
SLICE = 11
# Each is a class, and its strokes as corners (y, x) in that slice.
FIRST = [
    (2, [[(108, 140), (88, 173)], [(75, 64), (92, 91)]]),
    (1, [[(15, 15), (40, 50)], [(130, 15), (110, 75)], [(170, 100), (175, 170)]]),
]
CORRECTIONS = [
    (
        1,
        [
            [(104, 138), (84, 170)],
            [(79, 62), (95, 88)],
            [(65, 84), (79, 107)],
            [(153, 42), (153, 56)],
        ],
    ),
    (2, [[(149, 52), (149, 68)], [(99, 102), (108, 100)]]),
]


def follow(view):
    """Run the tutorial's code here, with ``view(*sources)`` in place of `sepdask view`."""
    text, names = (DOCS / "tutorial.md").read_text("utf-8"), {}
    for kind, code in re.findall(r"^```(python|sh)\n(.*?)^```$", text, re.M | re.S):
        if kind == "python":
            exec(code, names)
        for _, *words in map(shlex.split, code.splitlines() if kind == "sh" else ()):
            try:
                view(*words[1:]) if words[0] == "view" else main(words)
            except SystemExit as ended:
                assert not ended.code, words
    return names


def take_pictures(others):
    from benchmarks.viewer.desktop import Desktop

    def save(window, name, folder=DOCS / "images"):
        window.picture(path := folder / f"{name}.png")
        # A palette makes them small, and this way of choosing it keeps the rare colours.
        picture = Image.open(path).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
        picture.save(path, optimize=True)

    def paint(window):
        save(window, "opened", others)
        window.click(window.widget.start)
        painting = window.painting
        window.look((SLICE, 96, 96), zoom=2.6)
        save(window, "empty", others)
        window.type(painting.names[2], "vessel")
        for name, classes in (("painting", FIRST), ("corrected", CORRECTIONS)):
            for value, strokes in classes:
                window.paint(value, *strokes)
                if len(window.session.painted) == 1:
                    save(window, "one_class", others)
            window.settle()
            save(window, name)
        window.session.model.save("vessels.sepdask")
        window.click(painting.network)
        window.until(lambda: "Training" in painting.bar.text() and painting.bar.value() > 0)
        save(window, "training", others)
        window.click(painting.stop)
        window.until_said("Stopped")
        for out, name, said in (
            ("result.tif", "error", "OME"),
            ("result.ome.zarr", "result", "Wrote"),
        ):
            window.type(painting.out, out)
            window.click(painting.run)
            window.until_said(said)
            save(window, name, *[others] * (name == "error"))

    def view(*sources):
        window = Desktop(*sources, size=(1180, 700))
        if len(sources) == 1:
            paint(window)
        else:
            window.look((SLICE, 96, 96), zoom=2.6)
            save(window, "graph_slice", others)
            window.viewer.layers[0].visible = False
            window.viewer.layers[1].opacity = 1
            window.widget.parent().hide()
            window.pause(0.2)
            window.viewer.dims.ndisplay = 3
            save(window, "graph")
        window.close()

    follow(view)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        others = Path(*sys.argv[1:] or [folder]).resolve()
        with chdir(folder):
            take_pictures(others)
