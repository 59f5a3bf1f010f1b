import os
import shutil

import numpy as np
import pytest

from benchmarks.viewer.stores import sparse_store, specimen
from sepdask.viewer.project import Project
from sepdask.viewer.session import Session
from sepdask.viewer.strokes import swept


@pytest.fixture(scope="session")
def balls(tmp_path_factory):
    """The path of a small anisotropic image with an origin and two levels, and its true mask."""
    image, truth = specimen((12, 128, 192))
    path = tmp_path_factory.mktemp("viewer") / "balls.ome.zarr"
    return sparse_store(path, image.shape, np.zeros(3, int), image, levels=2), truth


@pytest.fixture
def start(tmp_path):
    """Opens the test's project on an image, and closes it after the test."""
    sessions = []

    def start(source, **reading):
        sessions.append(Session(Project(tmp_path / "a.project", str(source), reading)))
        return sessions[-1]

    yield start
    for session in sessions:
        session.close()


@pytest.fixture(scope="session")
def stroke():
    """Paints a line three voxels wide, and waits for the model and the preview."""

    def stroke(session, value, first, last):
        radii = (0,) * (len(first) - 2) + (1.5, 1.5)
        session.strokes.paint(swept(np.array(first), np.array(last), radii), value)
        session.strokes.commit()
        session.learn()
        session.wait()

    return stroke


@pytest.fixture(scope="session")
def on_desktop():
    """These tests move the pointer, so they never run on a display unasked."""
    if not os.environ.get("SEPDASK_DESKTOP"):
        pytest.skip("needs napari, Chromium and a display of its own: make test-viewer")
    assert shutil.which("xdotool") and shutil.which("chromium")
