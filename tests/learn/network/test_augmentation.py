import numpy as np

from sepdask.learn.network.augmentation import Augmentation


def test_turned_and_stretched_patches_stay_on_their_targets():
    def cut(shape):
        sizes.add(shape)
        depth = np.indices(shape)[0] / shape[0]
        return [depth[None].astype(np.float32), (depth >= 0.5).astype(np.int8)]

    rng, sizes, along = np.random.default_rng(0), set(), set()
    augmentation = Augmentation(True, np.zeros(1), [], turns=True, zooms=True)
    for _ in range(20):
        image, targets = augmentation.reshaped(cut, (8, 24, 32), rng)
        assert image.shape[1:] == targets.shape == (8, 24, 32)
        is_clear = np.abs(image[0] - 0.5) > 0.05
        np.testing.assert_array_equal((image[0] > 0.5)[is_clear], targets[is_clear])
        along |= {axis for axis in range(3) if np.diff(targets, axis=axis).any()}
    assert along == {0, 1, 2}
    assert len(sizes) > 10
