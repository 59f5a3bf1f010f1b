import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sepdask.cluster.connect import planned_capacity
from sepdask.cluster.resources import Capacity
from sepdask.engine.planning.layout import LayoutOptions, choose_block, choose_layout
from sepdask.engine.planning.memory import MemoryModel
from sepdask.errors import InputError
from sepdask.geometry import Grid

NOTHING = LayoutOptions(None, None, None)


def workload(shape, input_chunk=(64, 64, 64)):
    return MemoryModel(shape, 1, input_chunk, (6,) * len(shape), read_bytes=2, written_bytes=2)


def triples(most):
    return st.tuples(*[st.integers(1, most)] * 3)


@given(triples(1500), triples(300), st.none() | triples(700), st.integers(1, 64))
def test_blocks_are_whole_shards_of_whole_chunks(shape, input_chunk, wanted, threads):
    work = workload(shape, input_chunk)
    layout = choose_layout(work, LayoutOptions(None, None, wanted))
    block = choose_block(work, layout.shard, wanted, Capacity(threads, 2**29))
    for b, s, c in zip(block, layout.shard, layout.chunk, strict=True):
        assert b % s == s % c == 0
    if wanted is None:
        assert work.memory(block, layout.shard) <= 2**29
    else:
        assert list(map(min, block, shape)) == list(map(min, wanted, shape))
        assert all(s <= w for s, w in zip(layout.shard, wanted, strict=True))


def test_decoding_is_counted_in_whole_chunks():
    assert workload((768,) * 3, (256,) * 3).decoded((256,) * 3) == ((2 + 3 + 2) * 256) ** 3


@pytest.mark.parametrize("input_chunk", [(64, 64, 64), (256, 256, 256), (1, 2048, 2048)])
def test_blocks_follow_the_inputs_chunks(input_chunk):
    work = workload((2048,) * 3, input_chunk)
    block = choose_block(work, choose_layout(work, NOTHING).shard, None, Capacity(4, 2**31))
    cubes = work.decoded((256,) * 3)
    assert work.decoded(block) < min(cubes, 6 * math.prod(work.shape))


def test_every_core_gets_work():
    work = workload((512,) * 3)
    shard = choose_layout(work, NOTHING).shard
    for threads in (2, 4, 16):
        block = choose_block(work, shard, None, Capacity(threads, 2**32))
        assert len(Grid(work.shape, block)) % threads == 0


def test_two_terabytes_make_few_files_and_fit_small_workers():
    work = workload((10_000,) * 3)
    shard = choose_layout(work, NOTHING).shard
    assert 3 * len(Grid(work.shape, shard)) < 150_000
    assert work.memory(shard, shard) < 2**29


@pytest.mark.parametrize(
    ("chunk", "shard", "block", "message"),
    [
        (None, None, (8, 8), "one length for each of z, y, x"),
        (None, None, (8, 0, 8), "block along y is 0"),
        ("8,8,8", None, None, "chunk is '8,8,8'"),
        (8, 12, None, "whole number of chunks"),
        (None, 8, (8, 12, 8), "whole number of shards"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(chunk, shard, block, message):
    with pytest.raises(InputError, match=message):
        LayoutOptions.parse("zyx", (50, 50, 50), chunk, shard, block)


@pytest.mark.parametrize("input_chunk", [(64,) * 3, (256,) * 3, (1, 2048, 2048)])
@pytest.mark.parametrize("cluster", [{}, {"workers": 1}])
def test_with_no_limit_memory_does_not_grow_with_the_image(input_chunk, cluster):
    roomy = replace(planned_capacity(**cluster), task_memory=2**36)
    for side in (2**11, 2**13, 2**15):
        work = workload((side,) * 3, input_chunk)
        shard = choose_layout(work, NOTHING).shard
        assert work.memory(choose_block(work, shard, None, roomy), shard) <= 2**29
