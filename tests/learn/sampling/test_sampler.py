import numpy as np
import pytest

import sepdask as sd
from sepdask.cluster.connect import connect
from sepdask.io.image.opening import as_image
from sepdask.io.labels.crops import Crop
from sepdask.learn.sampling import labels
from sepdask.learn.sampling.label_index import index_labels
from sepdask.learn.sampling.sampler import Sampler
from sepdask.models.classifiers.dense import DenseClassifier
from sepdask.models.features import Features, Normalisation


@pytest.mark.parametrize("most_blocks", [256, 40])
def test_weights_undo_every_bias_in_the_draw(monkeypatch, most_blocks):
    monkeypatch.setattr(labels, "_BLOCK_VOXELS", 64 * 64)
    monkeypatch.setattr("sepdask.learn.sampling.sampler._MAX_BLOCKS", most_blocks)
    rng = np.random.default_rng(0)
    truth = rng.random((512, 512)) < 0.02
    image = truth + rng.standard_normal(truth.shape)
    painted = [Crop(as_image(truth), (0, 0))]
    labelling = labels.Labelling([labels.Example(as_image(image), painted, None)], None)
    identity = Features(Normalisation([0], [1]), (sd.SeparableBank([[[1]], [[1]]]),))
    with connect() as client:
        label_index = index_labels(client, labelling, show=False)
        sampler = Sampler(
            client, labelling, label_index, channels=(0,), background=0, seed=0, show=False
        )
        drawn = sampler.draw(
            identity, np.array([20_000, 2_000]), DenseClassifier(([[3]],), ([-3],))
        )
    assert label_index.counts.sum(axis=0).tolist() == [(~truth).sum(), truth.sum()]
    values, weights = drawn.features[drawn.targets == 0, 0], drawn.weights[drawn.targets == 0]
    assert values.mean() > 0.5  # bright background is what the judge gets wrong
    assert np.average(values, weights=weights) == pytest.approx(0, abs=0.05)
    totals = drawn.class_totals
    assert totals[1] / totals.sum() == pytest.approx(0.02, rel=0.1)
