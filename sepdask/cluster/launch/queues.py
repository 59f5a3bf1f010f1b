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
    """A batch system's commands. ``stuck`` matches the states of jobs that cannot progress."""

    submit: str
    cancel: str
    listing: tuple[str, ...]
    account_keyword: str
    directives: tuple[str, ...]
    """What makes a job inherit the environment, and log to the folder that it was sent from."""
    stuck: str

    @property
    def commands(self) -> tuple[str, ...]:
        return self.submit, self.cancel, self.listing[0]


# Held, never able to start, or never ending, as on a node that hangs. SLURM lists a job's state
# and then why it waits. The limits here are those on a single job, which no wait can meet.
_SLURM_STUCK = (
    r"^\S+ (?:[A-Z_]+ )?(COMPLETING|(?:JobHeld\w+|.*\bheld\b.*|BadConstraints|Invalid\w+"
    r"|DependencyNeverSatisfied|\w+NotAllowed|Partition(?:Config|NodeLimit|TimeLimit)"
    r"|(?:QOS|Assoc)Max\w+PerJob\w*|QOSMin\w+|MaxMemPerLimit)$)"
)
_SQUEUE = ("squeue", "--all", "-h", "-o", "%i %T %r")
SYSTEMS = {
    "slurm": System("sbatch", "scancel", _SQUEUE, "account", (), _SLURM_STUCK),
    "pbs": System("qsub", "qdel", ("qstat",), "account", ("-V", "-j oe"), r"\s([EH])\s+\S+$"),
    "lsf": System(
        "bsub", "bkill", ("bjobs",), "project", ("-o lsf-%J.out",), r"\s(PSUSP|UNKWN|ZOMBI)\s"
    ),
    "sge": System(
        "qsub", "qdel", ("qstat",), "project", ("-V", "-S /bin/bash"), r"\s([Ehd][a-zR]*)\s+\d+[/-]"
    ),
}


@dataclass(frozen=True)
class Queue:
    """The user's jobs in a batch system. They are submitted from the folder ``logs``."""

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

    def listed(self) -> dict[str, str | None] | None:
        """Map each job that waits or runs to its state if it is stuck, and otherwise to None.

        Returns None if the batch system does not answer.
        """
        answer = self._run(*self.system.listing, "-u", getpass.getuser())
        if answer.returncode and "No unfinished job" not in answer.stderr:  # LSF's empty list
            return None
        jobs = {}
        for line in map(str.strip, answer.stdout.splitlines()):
            if number := re.match(r"\d+", line):
                state = re.search(self.system.stuck, line)
                jobs[number[0]] = state[1] if state else None
        return jobs

    def cancel(self, numbers: Collection[str]) -> None:
        if numbers:
            self._run(self.system.cancel, *numbers)

    def log_tail(self, number: str) -> str:
        """Return the last lines of a job's log, for an error message."""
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
