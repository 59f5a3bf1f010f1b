"""deploy/mpi under Open MPI."""

import subprocess

import pytest

from .study import Study

_ONE_MACHINE = (
    "--allow-run-as-root --oversubscribe --mca btl self,vader --mca oob_tcp_if_include lo"
)


@pytest.fixture
def study(tmp_path, make_model):
    return Study(tmp_path, make_model())


def mpirun(study, ranks):
    job = study.job_file("mpi/job.toml", interface="lo")
    return subprocess.run(
        ["deploy/mpi/run.sh", job, "-n", str(ranks), *_ONE_MACHINE.split()],
        cwd=study.folder,
        env=study.environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_equals_the_local_run_and_a_bad_input_reaches_the_exit_status(study):
    (study.folder / "images/another.zarr").mkdir()
    run = mpirun(study, 4)
    assert run.returncode == 1, run.stderr
    assert "another.zarr" in run.stdout + run.stderr
    assert "Traceback" not in run.stderr
    study.assert_equal_to_local()


def test_succeeds_with_the_fewest_ranks(study):
    run = mpirun(study, 3)
    assert run.returncode == 0, run.stderr
    study.assert_equal_to_local()


def test_too_few_ranks_are_refused_once(study):
    run = mpirun(study, 2)
    assert run.returncode == 2
    assert run.stderr.count("the job has 2 ranks,") == 1
    assert not study.out.exists()
