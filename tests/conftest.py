import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets."""
    folder = os.environ.get("SEPDASK_DATA")
    if not folder:
        pytest.skip("set SEPDASK_DATA to the folder of public data sets")
    return Path(folder)
