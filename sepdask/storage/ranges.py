"""Read byte ranges with concurrent requests, in bounded memory."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from sepdask.storage.locations import Location, Url
from sepdask.storage.stores import AT_ONCE

Item = TypeVar("Item")
Result = TypeVar("Result")

_AHEAD_BYTES = 32 * 2**20
FETCH_MEMORY = 2 * _AHEAD_BYTES
"""The most bytes that reading ahead holds, as a body is in pieces before it is joined."""

LONGEST_GAP = 256 * 2**10
"""Fetching this much that is not needed costs less than another request."""

LONGEST_REQUEST = 4 * 2**20


class Span(NamedTuple):
    """A range of bytes in a file."""

    place: Location
    start: int
    stop: int


def concurrently(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    size: Callable[[Item], int] = lambda _: 0,
) -> Iterator[Result]:
    """Like `map`, but on threads that prefetch results up to a total ``size`` in bytes."""
    pool = ThreadPoolExecutor(AT_ONCE, "sepdask-request")
    running: deque[tuple[Future[Result], int]] = deque()
    try:
        for item in items:
            needed = size(item)
            while running and (
                len(running) >= 2 * AT_ONCE or needed + sum(n for _, n in running) > _AHEAD_BYTES
            ):
                yield running.popleft()[0].result()
            running.append((pool.submit(function, item), needed))
        while running:
            yield running.popleft()[0].result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def read_ranges(spans: Iterable[Span]) -> Iterator[bytes]:
    """Yield the bytes of each span in turn. At a URL, neighbours share a request."""
    for is_remote, run in itertools.groupby(spans, lambda span: isinstance(span.place, Url)):
        if is_remote:
            for group, content in concurrently(_fetch, _coalesced(run), _length):
                first = group[0].start
                yield from (content[span.start - first : span.stop - first] for span in group)
            continue
        for path, of_file in itertools.groupby(run, lambda span: span.place):
            with path.open("rb") as file:
                for span in of_file:
                    file.seek(span.start)
                    yield file.read(span.stop - span.start)


def _coalesced(spans: Iterable[Span]) -> Iterator[list[Span]]:
    group: list[Span] = []
    for span in spans:
        if group and not (
            span.place == group[0].place
            and 0 <= span.start - group[-1].stop <= LONGEST_GAP
            and span.stop - group[0].start <= LONGEST_REQUEST
        ):
            yield group
            group = []
        group.append(span)
    if group:
        yield group


def _length(group: list[Span]) -> int:
    return group[-1].stop - group[0].start


def _fetch(group: list[Span]) -> tuple[list[Span], bytes]:
    url = group[0].place
    assert isinstance(url, Url)
    return group, url.read_range(group[0].start, group[-1].stop)
