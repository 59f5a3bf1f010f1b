import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the fault run forks")
def test_every_kind_of_fault_ends_in_the_clean_output():
    command = [sys.executable, "-m", "benchmarks.faults"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| all | 16 | | 11 of 11 | 16 |" in done.stdout
