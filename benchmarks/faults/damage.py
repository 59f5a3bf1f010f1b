"""Damage to the files of a finished output. It knows only their names, not sepdask's readers."""

import re

_SHARD = re.compile(r"(?:labels/segmentation/)?(\d+)/.*")


def _truncate(path, rng):
    path.write_bytes(path.read_bytes()[: rng.randrange(1, path.stat().st_size)])


def _empty(path, rng):
    path.write_bytes(b"")


def _delete(path, rng):
    path.unlink()


def _flip_bit(path, rng):
    content = bytearray(path.read_bytes())
    # Which versions wrote an output is the one thing in it that nothing checks.
    unchecked = re.search(rb'"version": "[^"]*",\s*"libraries": {[^}]*}', content)
    start, stop = unchecked.span() if unchecked and path.parent.suffix == ".zarr" else (0, 0)
    place = rng.randrange(len(content) - (stop - start))
    content[place if place < start else place + stop - start] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


_HARMS = {"truncated": _truncate, "zero-length": _empty, "deleted": _delete, "flipped": _flip_bit}
KINDS = (
    *(f"shard {harm}" for harm in _HARMS),
    "shard stray",
    *(f"entry {harm}" for harm in _HARMS),
    "metadata deleted",
    "metadata flipped",
)


def level_of(key):
    """The pyramid level that a shard or its entry belongs to; None for metadata."""
    if key.endswith(("zarr.json", ".zarray", ".zattrs", ".zgroup")):
        return None
    match = _SHARD.fullmatch(key) or re.match(r"sepdask/level(\d+)/", key)
    return int(match[1]) if match else 0


def damage(out, keys, kind, level, rng, done):
    """Harm one of an output's ``keys``, apart from those ``done``. Gives its key, or None."""
    target, harm = kind.split()
    if target == "metadata":
        # With the copy of the metadata, nothing else of it: that is beyond repair.
        harmed = {key for key in done if level_of(key) is None}
        choices = {key for key in keys if level_of(key) is None and not harmed}
    else:
        at_level = {key for key in keys if level_of(key) == level}
        choices = {key for key in at_level if key.startswith("sepdask/") == (target == "entry")}
        # A bad entry hides its shard from any check, so the two are harmed at different levels.
        if any(
            level_of(k) == level and k.startswith("sepdask/") != (target == "entry") for k in done
        ):
            return None
    if harm == "stray":
        choices = {re.sub(r"\d+$", "0", key) for key in choices} - set(keys)
    if not (choices := sorted(choices - set(done))):
        return None
    key = rng.choice(choices)
    if harm == "stray":
        (out / key).write_bytes(rng.randbytes(100))
    else:
        _HARMS[harm](out / key, rng)
    return key
