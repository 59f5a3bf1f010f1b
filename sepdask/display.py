"""Text for terminals, and small pieces of HTML for notebooks and reports."""

import base64
import io
import sys
from collections.abc import Mapping
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

_CELL = "text-align:left;vertical-align:top;padding:2px 12px 2px 0"


def png_uri(pixels: "np.ndarray") -> str:
    """(y, x, 3) values from 0 to 1, as the address of an image that needs no file."""
    from PIL import Image

    buffer = io.BytesIO()
    Image.fromarray((255 * pixels.clip(0, 1)).round().astype("uint8")).save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def card(title: str, rows: Mapping[str, object], picture: "np.ndarray | None" = None) -> str:
    """What a notebook shows for a value. It sets no colours, so that it suits any theme."""
    cells = "".join(
        f'<tr><th style="{_CELL}">{escape(name)}</th>'
        f'<td style="{_CELL}">{escape(str(value))}</td></tr>'
        for name, value in rows.items()
    )
    image = ""
    if picture is not None:
        width = picture.shape[1] * max(min(640 // picture.shape[1], 8), 1)
        style = "image-rendering:pixelated;max-width:100%"
        image = f'<img alt="filters" width="{width}" style="{style}" src="{png_uri(picture)}">'
    return f"<div><strong>{escape(title)}</strong><table>{cells}</table>{image}</div>"


def printable(text: str) -> str:
    """With control characters spelled out, so that text from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    """Progress goes to stderr, so that stdout is only the result."""
    print(message, file=sys.stderr, flush=True)


def throughput(voxels_per_second: float) -> str:
    if voxels_per_second < 1e6:
        return f"{voxels_per_second:,.0f} voxels a second"
    return f"{voxels_per_second / 1e6:.1f} million voxels a second"
