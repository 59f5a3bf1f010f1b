import gc
import pickle
import uuid
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sepdask as sd
from sepdask.geometry import Region
from sepdask.io.readers import dask_cache
from sepdask.io.readers.arrays import DaskReader

VALUES = np.random.default_rng(0).normal(50, 20, (48, 48)).astype("f4")


def counted(values, folder):
    """A lazy copy, of nine chunks, that leaves a file in ``folder`` whenever one is computed."""
    folder.mkdir()

    def copy(chunk):
        (folder / uuid.uuid4().hex).touch()
        return chunk

    return da.from_array(values, chunks=16).map_blocks(copy, meta=values[:0, :0])


@pytest.mark.parametrize("job", ["segment", "processes", "convert", "objects", "tubes", "evaluate"])
def test_a_job_computes_each_chunk_once(job, make_model, tmp_path):
    is_image = job in ("segment", "processes", "convert")
    lazy = counted(VALUES if is_image else (VALUES > 70).astype("u1"), tmp_path / "calls")
    out, layout = tmp_path / "out", {"shard": 12, "block": 12}
    {
        "segment": lambda: sd.segment(lazy, make_model("yx"), out, **layout),
        "processes": lambda: sd.segment(lazy, make_model("yx"), out, workers=2, **layout),
        "convert": lambda: sd.convert(lazy, out, **layout),
        "objects": lambda: sd.label_objects(lazy, out, shard=24),
        "tubes": lambda: sd.measure_tubes(lazy, out, shard=24),
        "evaluate": lambda: sd.evaluate(lazy, VALUES > 70, cl_dice=True),
    }[job]()
    assert len(list((tmp_path / "calls").iterdir())) == 9


spans = st.tuples(st.integers(0, 48), st.integers(0, 48)).map(sorted)


@given(st.lists(st.tuples(spans, spans), max_size=3), st.sampled_from([0, 3000, 2**30]))
def test_any_region_is_right_however_little_is_kept(boxes, most):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dask_cache, "_MAX_BYTES", most)
        reader = DaskReader(da.from_array(VALUES, chunks=((5, 0, 30, 13), (47, 1))))
        for box in boxes:
            region = Region(*zip(*box, strict=True))
            np.testing.assert_array_equal(reader.read(region), VALUES[region.slices])


def test_the_files_go_with_the_reader_and_a_copy_elsewhere_has_its_own(tmp_path):
    whole = Region.whole(VALUES.shape)
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        reader = DaskReader(da.from_array(VALUES, chunks=24))
        reader.read(whole)
        assert len(list(Path(tmp_path).glob("*/*"))) == 4
        sent = pickle.dumps(reader)
        del reader
        gc.collect()
        assert not list(tmp_path.iterdir())
        np.testing.assert_array_equal(pickle.loads(sent).read(whole), VALUES)


def test_chunks_of_another_shape_than_declared_are_refused():
    lazy = da.from_array(VALUES, chunks=24).map_blocks(lambda chunk: chunk[1:], dtype="f4")
    with pytest.raises(sd.InputError, match="right chunks and dtype"):
        DaskReader(lazy).read(Region((0, 0), (4, 4)))
