"""Check that workers have the same sepdask and see the job's storage, and exclude the rest."""

import inspect
import pickle
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Client, WorkerPlugin

from sepdask.cluster import worker_plugin
from sepdask.cluster.code_version import IDENTITY
from sepdask.cluster.probes import Probe
from sepdask.errors import InputError, JobError, SepdaskWarning

_MAX_ADDRESSES, _MAX_PROBLEMS, _REGISTRATIONS = 4, 5, 3
_dismissed: WeakKeyDictionary[Client, dict[str, str]] = WeakKeyDictionary()


def check_workers(client: Client, probes: Sequence[Probe]) -> set[str]:
    """Refuse the cluster if a worker that is there now is unfit. Returns the others' ids."""
    answers = client.run(_BySource("answer"), IDENTITY, pickle.dumps(probes), on_error="return")
    passed, problems = set(), {}
    for address, answer in answers.items():
        if isinstance(answer, OSError):  # it is leaving, or else the plugin will check it
            continue
        if isinstance(answer, Exception):
            problems[address] = f"could not be checked ({answer!r})."
        elif answer[1] is not None:
            problems[address] = answer[1]
        else:
            passed.add(answer[0])
    if problems:
        summary = f"{len(problems)} of {len(answers)} workers cannot run this job:"
        raise InputError("\n".join([summary, *_describe(problems)]))
    return passed


def check_scheduler(client: Client) -> None:
    """Refuse a scheduler that lacks this sepdask, which it needs to unpickle tasks."""
    if found := client.run_on_scheduler(_BySource("code_problem"), IDENTITY):
        raise InputError(f"The scheduler {client.scheduler.address} {found}")


@contextmanager
def checking_workers(client: Client, probes: Sequence[Probe]) -> Iterator[None]:
    """Check the workers that are there now, and each that joins, before it gets a task."""
    passed = check_workers(client, probes)
    name = f"sepdask-check-{uuid.uuid4().hex}"
    dismissed = _dismissed.setdefault(client, {})

    def note(event: tuple[float, dict[str, str]]) -> None:
        dismissed[event[1]["address"]] = event[1]["problem"]

    client.subscribe_topic(name, note)
    try:
        plugin = _BySource("WorkerCheck", IDENTITY, pickle.dumps(probes), passed, client.id, name)
        with registered(client, plugin, name):
            yield
    finally:
        dismissed.clear()
        if client.status == "running":
            client.unsubscribe_topic(name)


def report_dismissed(client: Client, workers: Mapping[str, int]) -> None:
    """Warn of workers that just failed their check, or fail if there are no other ``workers``."""
    dismissed = _dismissed.get(client, {})
    problems = {address: dismissed.pop(address) for address in list(dismissed)}
    if not problems:
        return
    lines = _describe(problems)
    if not workers.keys() - problems.keys():
        raise JobError("\n".join(["No worker that joined can run this job:", *lines]))
    summary = "Workers that joined were closed, and the job goes on without them:"
    warnings.warn("\n".join([summary, *lines]), SepdaskWarning, stacklevel=2)


@contextmanager
def registered(client: Client, plugin: WorkerPlugin, name: str) -> Iterator[None]:
    """Keep ``plugin`` on every worker, including those that restart or join."""
    try:
        for attempts_left in reversed(range(_REGISTRATIONS)):
            try:
                client.register_plugin(plugin, name=name)
                break
            except OSError as error:  # one worker that leaves just then fails the broadcast
                if not attempts_left:
                    raise JobError(
                        f"The scheduler cannot reach all its workers ({error}). Check the "
                        "network between them, and run the job again."
                    ) from error
        yield
    finally:
        if client.status == "running":
            # A worker may be dying, or never have loaded it: neither may hide the real outcome.
            with suppress(KeyError, OSError):
                client.unregister_worker_plugin(name)


def _describe(problems: Mapping[str, str]) -> list[str]:
    """Return one line for each distinct problem, as hundreds of workers may share one."""
    sharing: dict[str, list[str]] = {}
    for address in sorted(problems):
        sharing.setdefault(problems[address], []).append(address)
    lines = []
    for problem, addresses in list(sharing.items())[:_MAX_PROBLEMS]:
        more = len(addresses) - _MAX_ADDRESSES
        named = ", ".join(addresses[:_MAX_ADDRESSES]) + f" and {more} more" * (more > 0)
        lines.append(f"  {'Each of ' * (len(addresses) > 1)}{named} {problem}")
    return lines + ["  And more."] * (len(sharing) > _MAX_PROBLEMS)


class _BySource(WorkerPlugin):
    """Unpickles as a function of `worker_plugin`, or given ``arguments``, as its result.

    A reference would need this sepdask on the worker, and bytecode this version of Python.
    """

    _SOURCE = inspect.getsource(worker_plugin)

    def __init__(self, name: str, *arguments: Any) -> None:
        self._name, self._arguments = name, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        expression = f"exec(source, module) or module[{self._name!r}]"
        module = {"__name__": "sepdask_worker_plugin"}
        names = {"source": self._SOURCE, "module": module, "arguments": self._arguments}
        return eval, (expression + "(*arguments)" * bool(self._arguments), names)
