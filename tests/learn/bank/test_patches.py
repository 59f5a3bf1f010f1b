import numpy as np
import pytest
from scipy import ndimage

from sepdask.cluster.connect import connect
from sepdask.io.image.opening import as_image
from sepdask.learn.bank.patches import sample_patches
from sepdask.learn.bank.preparation import prepare

SIZE, SHAPE = (7, 7), (32, 32)
EVERYWHERE = np.ones(SHAPE, bool)


@pytest.fixture(scope="module")
def client():
    with connect() as client:
        yield client


def blobs(shape, seed=0):
    return 10 * ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 1.5)


def sample(client, image, *, mask=None, count=6, channels=(0,), axes=None):
    partitions = sample_patches(
        client,
        [as_image(image, axes=axes)],
        [None if mask is None else as_image(mask)],
        channels=channels,
        size=SIZE,
        shape=SHAPE,
        count=count,
        partitions=4,
        rng=np.random.default_rng(0),
    )
    return [patch for partition in partitions.gather() for patch in partition]


@pytest.mark.parametrize("noise", [0, 1])
def test_the_little_structure_in_an_image_is_found(client, noise):
    image = noise * np.random.default_rng(1).standard_normal((800, 800))
    image[320:384, 640:736] += blobs((64, 96))
    patches = sample(client, image)
    cells = image[320:384, 640:736].reshape(2, 32, 3, 32).swapaxes(1, 2).reshape(6, *SHAPE)
    expected = [prepare(cell, EVERYWHERE, SIZE, SHAPE).structure for cell in cells]
    assert sorted(patch.structure for patch in patches) == sorted(expected)


def test_what_is_masked_has_no_effect(client):
    image, mask = blobs((100, 90)), np.zeros((100, 90), np.uint8)
    mask[10:70, 20:85] = 255
    clean, spoilt = (
        sample(client, x, mask=mask, count=99) for x in (image, image + 1e6 * (mask == 0))
    )
    assert sum(patch.valid.sum() for patch in clean) == 60 * 65
    np.testing.assert_array_equal([p.values for p in clean], [p.values for p in spoilt])


def test_every_chosen_channel_and_frame_gives_patches(client):
    image = blobs((2, 3, *SHAPE))
    patches = sample(client, image, count=99, channels=(0, 2), axes="tcyx")
    planes = image[:, [0, 2]].reshape(4, *SHAPE)
    expected = [prepare(plane, EVERYWHERE, SIZE, SHAPE).structure for plane in planes]
    assert sorted(patch.structure for patch in patches) == sorted(expected)


def test_offset_and_gain_do_not_matter():
    image = blobs(SHAPE)
    plain, bright = (prepare(x, EVERYWHERE, SIZE, SHAPE) for x in (image, 60_000 + 7 * image))
    np.testing.assert_allclose(plain.values, bright.values, atol=1e-4)


def test_hot_pixels_and_nan_leave_the_rest_as_it_was():
    image = blobs(SHAPE)
    spoilt = image.copy()
    spoilt[5, 5], spoilt[20, 9], spoilt[9, 20], spoilt[25, 25] = 1e9, -1e7, np.nan, np.inf
    before, after = (prepare(x, EVERYWHERE, SIZE, SHAPE) for x in (image, spoilt))
    assert (~after.valid).sum() == 2
    assert np.corrcoef(before.values.ravel(), after.values.ravel())[0, 1] > 0.97


def test_a_thin_diagonal_line_is_not_a_row_of_hot_pixels():
    assert prepare(np.eye(32), EVERYWHERE, SIZE, SHAPE).values.diagonal().min() > 1
