import pytest

from sepdask.cluster.connect import connect


@pytest.fixture(scope="module")
def client():
    with connect() as client:
        yield client


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr("sepdask.jobs.evaluate.tally._BLOCK_VALUES", 2048)
