import functools
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import sepdask as sd
from sepdask.jobs.apply.fingerprint import function_digest

IMAGE = np.random.default_rng(0).integers(0, 1000, (20, 40, 50), np.uint16)


def blur(block):
    return ndimage.gaussian_filter(block.astype("f4"), 1, radius=3)


def read(path):
    return sd.open_image(path).values


@settings(max_examples=8)
@given(st.sampled_from([8, 16, 64]), st.integers(5, 60), st.integers(0, 15))
def test_blocks_tiles_and_regions_never_show(tmp_path_factory, shard, tile, start):
    out, region = tmp_path_factory.mktemp("apply") / "out", np.s_[start:, 3:31, start:40]
    sd.apply(IMAGE, blur, out, halo=3, shard=shard, chunk=8, tile=tile, region=region)
    np.testing.assert_array_equal(read(out), blur(IMAGE)[region])


def test_two_lengths_of_halo_go_slice_by_slice(tmp_path):
    sd.apply(IMAGE, blur, tmp_path / "out", halo=(3, 3), shard=16)
    np.testing.assert_array_equal(read(tmp_path / "out"), [blur(plane) for plane in IMAGE])


def test_channels_frames_and_a_mask(tmp_path):
    movie, mask = IMAGE.reshape(4, 5, 40, 50), IMAGE[0] > 500
    mask[:16] = False

    def extremes(block):
        return np.stack([block.min(axis=0), block.max(axis=0)])

    sd.apply(movie, extremes, tmp_path / "out", halo=0, axes="tcyx", mask=mask, shard=16)
    np.testing.assert_array_equal(read(tmp_path / "out"), [extremes(f) * mask for f in movie])


def test_a_function_that_writes_to_its_block_harms_nothing(tmp_path):
    def doubled(block):
        block *= 2
        return block

    image = IMAGE.copy()
    sd.apply(image, doubled, tmp_path / "out", halo=2, shard=16)
    np.testing.assert_array_equal(image, IMAGE)
    np.testing.assert_array_equal(read(tmp_path / "out"), 2 * IMAGE)


def test_a_thin_mask_survives_in_the_pyramid(tmp_path):
    sd.apply(np.eye(600), lambda block: block > 0.5, tmp_path / "out", halo=0)
    np.testing.assert_array_equal(sd.open_image(tmp_path / "out", level=1), np.eye(300, dtype="u1"))


@pytest.mark.parametrize(
    ("function", "halo", "message"),
    [
        (blur, 0, "borders would show"),
        (lambda block: block / block.sum(), 2, "statistics of the whole block"),
        (lambda block: block[1:-1], 1, "same spatial shape"),
        (lambda block: None, 0, "returned a NoneType"),
        (blur, (1, 2, 3, 4), "one for each of z, y, x"),
        (blur, -1, "at least 0"),
        (3, 0, "must be a function"),
    ],
)
def test_refusals_write_nothing(tmp_path, function, halo, message):
    with pytest.raises(sd.InputError, match=message):
        sd.apply(IMAGE, function, tmp_path / "out", halo=halo)
    assert not list(tmp_path.iterdir())


def test_seams_can_be_insisted_on(tmp_path):
    sd.apply(IMAGE, blur, tmp_path / "out", halo=0, shard=16, check_halo=False)
    np.testing.assert_array_equal(read(tmp_path / "out")[:16, :16, :16], blur(IMAGE[:16, :16, :16]))


def test_the_functions_own_error_is_shown_with_its_place(tmp_path):
    with pytest.raises(sd.SepdaskError, match=r"block at \(0, .*ZeroDivisionError"):
        sd.apply(IMAGE, lambda block: 1 // 0, tmp_path / "out", halo=0)


def test_a_changed_function_is_never_resumed(tmp_path):
    def adding(amount):
        return lambda block: block + amount

    options = {"halo": 0, "shard": 16}
    sd.apply(IMAGE, adding(1), tmp_path / "out", part="0/2", **options)
    with pytest.raises(sd.InputError, match="function"):
        sd.apply(IMAGE, adding(2), tmp_path / "out", **options)
    assert sd.apply(IMAGE, adding(1), tmp_path / "out", **options).voxels < IMAGE.size
    np.testing.assert_array_equal(read(tmp_path / "out"), IMAGE + 1)


SOURCE = """
import functools, numpy as np
from scipy import ndimage
GAIN, WEIGHTS = 2, np.ones(3)
@functools.lru_cache
def helper(n): return 1 if n < 1 else helper(n - 1)
class Scale:
    def __init__(self): self.by = 5
    def __call__(self, block): return block * self.by
scale = Scale()
def function(block, size=3):
    assert str(block.dtype) in {"uint8", "uint16", "float32"}
    return scale(ndimage.median_filter(block, size)) * GAIN * helper(4) + WEIGHTS.sum()
"""


def digest_of(source):
    exec(source, namespace := {"__name__": "__main__"})
    return function_digest(namespace["function"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 2,", "= 3,"),
        ("ones(3)", "ones(4)"),
        ("return 1", "return 2"),
        ("by = 5", "by = 6"),
        ("block * self", "block + self"),
        ("size=3", "size=5"),
        ("median", "maximum"),
    ],
)
def test_the_digest_sees_all_that_the_function_uses(old, new):
    assert digest_of(SOURCE) == digest_of(f"# a comment\n{SOURCE}")
    assert digest_of(SOURCE) != digest_of(SOURCE.replace(old, new))


def test_the_digest_is_the_same_in_another_process():
    script = f"{SOURCE}\nfrom {function_digest.__module__} import function_digest as d"
    done = subprocess.run(
        [sys.executable, "-c", f"{script}\nprint(d(function))"], capture_output=True
    )
    assert done.stdout.decode().strip() == digest_of(SOURCE)


def test_the_digest_of_a_library_function_has_its_arguments():
    one, two = (functools.partial(ndimage.gaussian_filter, sigma=s) for s in (1, 2))
    assert len({function_digest(each) for each in (one, two, np.sqrt, np.log)}) == 4


def test_the_digest_of_a_torch_module_has_its_weights():
    torch = pytest.importorskip("torch")

    def digest(seed):
        torch.manual_seed(seed)
        return function_digest(torch.nn.Conv2d(1, 1, 3))

    assert digest(0) == digest(0) != digest(1)


def test_a_value_that_cannot_be_compared_asks_for_a_version():
    lock = threading.Lock()
    with pytest.raises(sd.InputError, match="version="):
        function_digest(lambda block: lock and block)
