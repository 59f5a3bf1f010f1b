"""The ``view`` command."""

import getpass
import os
import socket
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Argument, Option

from sepdask.errors import InputError
from sepdask.jobs.declaration.values import parse_voxel_size


def view(
    image: Annotated[str, Argument(metavar="IMAGE", help="An image, or a project to go on with.")],
    results: Annotated[
        list[str] | None,
        Argument(metavar="[RESULT]...", help="Outputs, labels, graphs or points to show over it."),
    ] = None,
    project: Annotated[
        str | None, Option(metavar="DIR", help="Start painting, and keep the strokes here.")
    ] = None,
    web: Annotated[
        bool, Option("--web", help="Serve neuroglancer on loopback, in place of opening napari.")
    ] = False,
    port: Annotated[
        int | None, Option(metavar="N", min=1, max=65535, help="For --web. By default a free one.")
    ] = None,
    axes: Annotated[
        str | None, Option(metavar="LETTERS", help="A letter from tczyx for each stored axis.")
    ] = None,
    level: Annotated[
        int | None, Option(metavar="N", help="The image's finest pyramid level to show and paint.")
    ] = None,
    voxel_size: Annotated[
        str | None, Option(metavar="Z,Y,X", help="The image's micrometres along each spatial axis.")
    ] = None,
) -> None:
    """Show an image and its results, and paint on it to train a model."""
    if web and project is not None:
        raise InputError("--project is for painting, which needs napari. Leave out --web.")
    if port is not None and not web:
        raise InputError("--port is for --web. Add that, or leave the port out.")
    package, extra = ("neuroglancer", "web") if web else ("napari", "napari")
    if find_spec(package) is None:
        raise InputError(
            f"This needs {package}, which the extra '{extra}' has: pip install '.[{extra}]'."
        )
    sources, size = (
        [image, *(results or ())],
        voxel_size and parse_voxel_size("--voxel-size", voxel_size),
    )
    reading = {"axes": axes, "level": level, "voxel_size": size or None}
    if web:
        _serve(sources, reading, port or 0)
    else:
        _show(sources, reading, project)


def _show(sources: list[str], reading: dict[str, Any], project: str | None) -> None:
    from sepdask.viewer.reader import layer_data, with_project

    layers = layer_data(sources, reading)
    has_screen = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")))
    if sys.platform == "linux" and not has_screen:  # Qt would abort
        raise InputError("There is no display for napari's window. Over SSH, use --web.")
    import napari

    from sepdask.viewer.window import open_window

    _window = open_window(layers, project or with_project(sources, reading)[2])
    napari.run()


def _serve(sources: list[str], reading: dict[str, Any], port: int) -> None:
    from sepdask.viewer.reader import open_all, with_project
    from sepdask.viewer.web import WebServer

    # No browser is started, as the token would then stand in its command line, for all to see.
    with WebServer(open_all(*with_project(sources, reading)[:2]), port) as server:
        port, login = server.server_port, f"{getpass.getuser()}@{socket.gethostname()}"
        print(
            f"If this is another machine, first run on your own:\n\n"
            f"    ssh -N -o ExitOnForwardFailure=yes -L {port}:127.0.0.1:{port} {login}\n\n"
            f"Paste this into a browser. Keep it to yourself: it is the key to the images.\n\n"
            f"    {server.url}\n\nCtrl-C ends it.",
            flush=True,
        )
        with suppress(KeyboardInterrupt):
            server.serve_forever()
