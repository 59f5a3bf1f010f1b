import sepdask as sd
from sepdask.jobs.declaration.base import declared_jobs


def test_every_public_name_can_be_imported():
    assert all(getattr(sd, name) is not None for name in sd.__all__)


def test_every_declared_job_is_public():
    assert {spec.function_name for spec in declared_jobs()} <= set(sd.__all__)
