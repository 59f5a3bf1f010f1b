import pytest

from sepdask.engine.cluster import connect


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect() as client, client.as_current():
        yield client
