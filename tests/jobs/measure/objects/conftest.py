import pytest

from sepdask.cluster.connect import connect


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect() as client, client.as_current():
        yield client


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
