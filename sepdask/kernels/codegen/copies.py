"""Copying runs of floats between byte addresses."""

from sepdask.kernels.codegen.jit import LANES, TARGET, helper
from sepdask.kernels.codegen.vector import FLOAT_BYTES, LINE_BYTES, Emitter, Value, emitted

STREAMS_WELL = TARGET[1].startswith("znver")
"""AMD's cores go on computing while streamed stores drain. Intel's wait, and prefetch better."""

_LINE = LINE_BYTES // FLOAT_BYTES


@emitted
def copy_floats(e: Emitter, source: Value, target: Value, length: Value) -> None:
    """Copy exactly ``length`` floats."""
    e.copy(source, target, length)


@emitted
def fill_floats(e: Emitter, source: Value, target: Value, length: Value) -> None:
    """Repeat the float at ``source``, in whole vectors."""
    value = e.splat(source)
    with e.loop(0, length, LANES) as at:
        e.store(value, target, at)


@emitted
def _stream_lines(e: Emitter, source: Value, target: Value, length: Value) -> None:
    with e.loop(0, length, LANES) as at:
        e.stream(e.load(source, at), target, at)


@helper
def stream_floats(source: int, target: int, length: int) -> None:
    """Copy past the caches, which spares reading the target first. End with `finish_streams`."""
    head = min(-target % LINE_BYTES // FLOAT_BYTES, length)
    whole = (length - head) // _LINE * _LINE
    _stream_lines(source + head * FLOAT_BYTES, target + head * FLOAT_BYTES, whole)
    copy_floats(source, target, head)
    done = (head + whole) * FLOAT_BYTES
    copy_floats(source + done, target + done, length - head - whole)


@emitted
def _prefetch(e: Emitter, address: Value) -> None:
    e.prefetch(address)


@helper
def prepare_stream(target: int, length: int) -> None:
    """Fetch the lines at the ends that `stream_floats` will fill only in part."""
    for end in (target, target + length * FLOAT_BYTES):
        if end % LINE_BYTES:
            _prefetch(end)


@emitted
def finish_streams(e: Emitter) -> None:
    """Make what was streamed visible to other threads."""
    e.builder.fence("seq_cst")
