import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.ndimage as ndi
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sepdask as sd

BANK = sd.FilterBank(np.random.default_rng(0).standard_normal((3, 3, 5)))
IMAGES = np.random.default_rng(1).standard_normal((2, 20, 30))


@pytest.mark.parametrize("images", [IMAGES, [IMAGES[0], IMAGES[1, :7]]])
def test_rows_are_voxels_and_columns_are_filters(images):
    table = sd.BankTransformer(BANK, mode="wrap").fit_transform(images)
    for column, taps in zip(table.T, BANK.filters, strict=True):
        expected = [ndi.convolve(image, taps, mode="wrap").ravel() for image in images]
        np.testing.assert_allclose(column, np.concatenate(expected), atol=1e-5)


def test_a_cloned_pipeline_learns_pickles_and_names_its_features():
    labels = [ndi.convolve(image, BANK.filters[1]).ravel() > 0 for image in IMAGES]
    steps = sd.BankTransformer(BANK), StandardScaler(), LogisticRegression()
    pipeline = clone(make_pipeline(*steps)).set_params(banktransformer__method="fft")
    pipeline = pickle.loads(pickle.dumps(pipeline.fit(IMAGES[0], labels[0])))
    assert pipeline.score(IMAGES[1], labels[1]) > 0.97
    assert list(pipeline[:-1].get_feature_names_out()) == ["filter0", "filter1", "filter2"]
    assert pipeline[:1].transform(IMAGES).shape == (1200, 3)


def test_refusals():
    with pytest.raises(sd.InputError, match="mode"):
        sd.BankTransformer(BANK, mode="edge").fit(IMAGES)
    with pytest.raises(sd.InputError, match="no images"):
        sd.BankTransformer(BANK).transform([])


def test_filters_and_models_do_not_import_scikit_learn():
    code = "import sys, sepdask as sd; sd.convolve, sd.load; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
