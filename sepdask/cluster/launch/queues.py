"""Submitting, listing and cancelling jobs with a batch system's own commands.

dask-jobqueue's clusters never ask the queue, so cannot tell a waiting job from a dead one.
"""

import getpass
import re
import subprocess
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sepdask.errors import JobError

_COMMAND_SECONDS = 120
_LOG_LINES = 8


@dataclass(frozen=True)
class System:
    submit: str
    cancel: str
    listing: tuple[str, ...]
    account_keyword: str
    directives: tuple[str, ...]
    """What makes a job inherit the environment, and log to the folder that it was sent from."""

    @property
    def commands(self) -> tuple[str, ...]:
        return self.submit, self.cancel, self.listing[0]


SYSTEMS = {
    "slurm": System("sbatch", "scancel", ("squeue", "--all", "-h", "-o", "%i"), "account", ()),
    "pbs": System("qsub", "qdel", ("qstat",), "account", ("-V", "-j oe")),
    "lsf": System("bsub", "bkill", ("bjobs",), "project", ("-o lsf-%J.out",)),
    "sge": System("qsub", "qdel", ("qstat",), "project", ("-V", "-S /bin/bash")),
}


@dataclass(frozen=True)
class Queue:
    system: System
    logs: Path

    def submit(self, script: str) -> str:
        """Return the new job's number."""
        (self.logs / "worker.sh").write_text(script, encoding="utf-8")
        answer = self._run(self.system.submit, script=script)
        # A site's own notices come first.
        number = re.search(r"\d+", answer.stdout.strip().rpartition("\n")[2])
        if answer.returncode or not number:
            raise JobError(
                f"{self.system.submit} refused {self.logs / 'worker.sh'}: "
                f"{(answer.stderr + answer.stdout).strip()}"
            )
        return number[0]

    def listed(self) -> set[str] | None:
        """The user's jobs that wait or run, or None if the batch system does not say."""
        answer = self._run(*self.system.listing, "-u", getpass.getuser())
        if answer.returncode and "No unfinished job" not in answer.stderr:  # LSF's empty list
            return None
        return set(re.findall(r"^\s*(\d+)", answer.stdout, re.MULTILINE))

    def cancel(self, numbers: Collection[str]) -> None:
        if numbers:
            self._run(self.system.cancel, *numbers)

    def log_tail(self, number: str) -> str:
        for log in self.logs.iterdir():
            if number in re.findall(r"\d+", log.name):
                with suppress(OSError):
                    lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
                    return "\n".join([f"{log} ends with:", *lines])
        return f"Job {number} left no log in {self.logs}. Can the nodes write to that folder?"

    def _run(self, *command: str, script: str = "") -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                command,
                input=script,
                cwd=self.logs,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_COMMAND_SECONDS,
                # Ctrl-C must not end a submission before we know the job's number.
                start_new_session=True,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return subprocess.CompletedProcess(command, 1, "", str(error))
