import itertools
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from sepdask import Model, SeparableBank
from sepdask.cli import main
from sepdask.models.classifiers.dense import DenseClassifier
from sepdask.models.features import Features, Normalisation

# Left to their defaults, cloud libraries look for credentials at a metadata address.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_quiet_time(monkeypatch):
    """A job file would wait to see whether the inputs that a test just wrote are still arriving."""
    monkeypatch.setattr("sepdask.batch.arrival.QUIET_SECONDS", 0)


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets."""
    folder = os.environ.get("SEPDASK_DATA")
    if not folder:
        pytest.skip("set SEPDASK_DATA to the folder of public data sets")
    return Path(folder)


@pytest.fixture(scope="session")
def make_model():
    """Makes models with random weights, which suit images with values of about 0 to 100."""

    def make(axes="zyx", n_channels=1, classes=(0, 1), size=5, rank=4, hidden=(8,), seed=0):
        rng = np.random.default_rng(seed)
        sizes = np.broadcast_to(size, len(axes))
        banks = tuple(
            SeparableBank([rng.standard_normal((rank, n)) / np.sqrt(n) for n in sizes])
            for _ in range(n_channels)
        )
        n_logits = len(classes) if len(classes) > 2 else 1
        shapes = list(itertools.pairwise((n_channels * rank, *hidden, n_logits)))
        weights = tuple(rng.standard_normal(shape) / np.sqrt(shape[0]) for shape in shapes)
        return Model(
            features=Features(Normalisation([50] * n_channels, [0.03] * n_channels), banks),
            classifier=DenseClassifier(weights, tuple(rng.normal(0, 0.1, n) for _, n in shapes)),
            n_channels=n_channels,
            channels=tuple(range(n_channels)),
            classes=tuple(classes),
            background=classes[0],
            threshold=0.5,
        )

    return make


@pytest.fixture
def run(capsys):
    """Run a command of these words; give its status, stdout and stderr."""

    def run(*words):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, words)))
        return stopped.value.code, *capsys.readouterr()

    return run
