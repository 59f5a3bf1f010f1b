"""The processes and the disk that the fault run breaks. Linux only.

Drivers and workers are forked from one warm process, as starting each afresh takes seconds.
"""

import asyncio
import errno
import logging
import multiprocessing
import os
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import distributed.utils
from distributed import Scheduler, Worker

from sepdask.storage import retries

_FORK = multiprocessing.get_context("fork")
_LOCAL = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
_UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]
_IN_NAMESPACE = "SEPDASK_FAULTS_IN_NAMESPACE"
_HANG_SECONDS = 60
FOR_EVER = 2**30


class Child:
    """``function(report)`` in a forked process, which last reports its result or its error."""

    def __init__(self, function):
        self._results, sender = _FORK.Pipe(duplex=False)

        def main():
            logging.disable(logging.CRITICAL)
            # Its thread stayed behind in the parent.
            distributed.utils._offload_executor = ThreadPoolExecutor(1)
            try:
                sender.send(function(sender.send))
            except Exception as error:
                sender.send(error)
            os._exit(0)

        self._process = _FORK.Process(target=main, daemon=True)
        self._process.start()
        sender.close()

    def wait_until(self, happened):
        """Or until it has something to report."""
        deadline = time.monotonic() + _HANG_SECONDS
        while not (happened() or self._results.poll(0.004)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"A process hung for {_HANG_SECONDS} s.")

    def receive(self):
        self.wait_until(lambda: False)
        return self._results.recv()

    def result(self):
        try:
            return self.receive()
        finally:
            self.kill()

    def kill(self):
        """Whether it died of this."""
        self._process.kill()
        self._process.join()
        return self._process.exitcode == -signal.SIGKILL


class Cluster:
    """A scheduler and two workers over TCP, which outlive drivers as a facility's cluster does."""

    def __init__(self, scratch):
        self._scratch = scratch
        self._scheduler = self._serve(lambda: Scheduler(port=0, **_LOCAL))
        self.address = self._scheduler.receive()
        self._workers = [self._start_worker() for _ in range(2)]

    @staticmethod
    def _serve(make):
        async def serve(report):
            async with make() as server:
                report(server.address)
                await server.finished()

        return Child(lambda report: asyncio.run(serve(report)))

    def _start_worker(self):
        options = {"nthreads": 1, "memory_limit": "2GiB", "local_directory": self._scratch}
        worker = self._serve(lambda: Worker(self.address, **options, **_LOCAL))
        worker.receive()
        return worker

    def kill_worker(self, number):
        self._workers.pop(number).kill()

    def replace_worker(self):
        self._workers.append(self._start_worker())

    def close(self):
        for child in (*self._workers, self._scheduler):
            child.kill()


class Disk:
    """The folder for outputs. It is a small tmpfs of its own where one may be mounted."""

    def __init__(self, path):
        path.mkdir()
        self.path = path
        self.is_real = _IN_NAMESPACE in os.environ
        if self.is_real:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "faults", path], check=True)
        # Shared with every process that is forked later, and with no lock for a kill to leave held.
        self._left, self._errno, self._hits = (_FORK.RawValue("q") for _ in range(3))
        os.fsync = self._failing(os.fsync, lambda file: stat.S_ISREG(os.fstat(file).st_mode))
        os.replace = self._failing(os.replace, lambda draft: str(draft).startswith(str(path)))
        retries.PAUSES = tuple(pause / 20 for pause in retries.PAUSES)

    def _failing(self, call, applies):
        def failing(first, *rest, **options):
            if self._left.value > 0 and applies(first):
                self._left.value -= 1
                self._hits.value += 1
                raise OSError(self._errno.value, os.strerror(self._errno.value))
            return call(first, *rest, **options)

        return failing

    @property
    def errors_raised(self):
        return self._hits.value

    @contextmanager
    def failing(self, count, number=errno.EIO):
        """The next ``count`` syncs and renames of files fail, in whichever process."""
        self._hits.value, self._errno.value, self._left.value = 0, number, count
        try:
            yield
        finally:
            self._left.value = 0

    @contextmanager
    def full(self):
        if not self.is_real:
            with self.failing(FOR_EVER, errno.ENOSPC):
                yield
            return
        with (self.path / "ballast").open("ab", buffering=0) as ballast, suppress(OSError):
            while True:
                ballast.write(bytes(2**20))
        try:
            yield
        finally:
            (self.path / "ballast").unlink()

    def close(self):
        if self.is_real:
            subprocess.run(["umount", "--lazy", self.path], check=True)


def enter_mount_namespace(folder):
    """Start this program again where it may mount a tmpfs, if the system allows that."""
    if _IN_NAMESPACE in os.environ:
        return
    with suppress(OSError, subprocess.CalledProcessError):
        trial = [*_UNSHARE, "mount", "-t", "tmpfs", "trial", folder]
        subprocess.run(trial, check=True, capture_output=True)
        command = [*_UNSHARE, sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {_IN_NAMESPACE: "1"})
