"""Notices that the chunks of a zarr array at a URL have changed, from a small sample of them."""

import hashlib

from sepdask.io.image.image import RawImage
from sepdask.io.image.views import underlying
from sepdask.io.readers.zarr.reader import ZarrReader
from sepdask.storage.locations import Url
from sepdask.storage.ranges import concurrently
from sepdask.storage.stores import AT_ONCE


def chunk_versions(stored: RawImage) -> dict[str, str]:
    """By key. A chunk that cannot be reached is left out, and is reported when it is read."""
    pixels = underlying(stored.pixels)
    if not isinstance(pixels, ZarrReader) or pixels.url is None:
        return {}
    keys = pixels.spread_keys(AT_ONCE)
    versions = concurrently(_version, (pixels.url / key for key in keys))
    return {key: version for key, version in zip(keys, versions, strict=True) if version}


def _version(file: Url) -> str | None:
    try:
        return hashlib.sha256(repr(file.stamp()).encode()).hexdigest()[:8]
    except FileNotFoundError:
        return "absent"
    except OSError:
        return None
