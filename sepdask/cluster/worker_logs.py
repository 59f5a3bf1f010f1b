"""Forward the workers' log records to the driver's log, and log workers that join or leave."""

import logging
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

from distributed import Client, WorkerPlugin

from sepdask import logs
from sepdask.cluster.local import in_process
from sepdask.cluster.worker_checks import registered
from sepdask.errors import without_credentials

logger = logging.getLogger(__name__)

_SCHEDULER_TOPIC = "all"
_forwarding: WeakSet[Client] = WeakSet()


@contextmanager
def forwarding_logs(client: Client) -> Iterator[None]:
    """Forward workers' records inside the block, if the ``sepdask`` logger shows INFO."""
    if client in _forwarding or not logs.logger.isEnabledFor(logging.INFO):
        yield
        return
    threads = client.nthreads().values()
    address = "this process" if in_process(client) else client.scheduler.address
    logger.info("Using %s: %d workers, %d threads", address, len(threads), sum(threads))
    with ExitStack() as undo:
        _forwarding.add(client)
        undo.callback(_forwarding.discard, client)
        if not in_process(client):
            topic = f"sepdask-log-{uuid.uuid4().hex}"
            for name, handler in [(topic, _log_record), (_SCHEDULER_TOPIC, _log_membership)]:
                client.subscribe_topic(name, handler)
                undo.callback(_unsubscribe, client, name)
            plugin = _Forwarder(topic, logs.logger.getEffectiveLevel())
            undo.enter_context(registered(client, plugin, topic))
        yield


def _unsubscribe(client: Client, topic: str) -> None:
    if client.status == "running":
        client.unsubscribe_topic(topic)


def _log_record(event: tuple[float, dict[str, Any]]) -> None:
    record = event[1]
    logging.getLogger(record["name"]).log(record["level"], "%(text)s (on %(worker)s)", record)


def _log_membership(event: tuple[float, Any]) -> None:
    change = event[1] if isinstance(event[1], dict) else {}
    if change.get("action") == "add-worker":
        logger.info("Worker %s joined", change["worker"])
    elif change.get("action") == "remove-worker" and change.get("expected"):
        logger.info("Worker %s retired", change["worker"])
    elif change.get("action") == "remove-worker":
        tasks = len(change.get("processing-tasks", ()))
        logger.warning("Lost worker %s. Its %d tasks will run again", change["worker"], tasks)


class _Forwarder(WorkerPlugin):
    """Sends a worker's records to the driver as events of ``topic``."""

    def __init__(self, topic: str, level: int) -> None:
        self._topic, self._level, self._driver = topic, level, _process()

    def setup(self, worker: Any) -> None:
        self._undo = ExitStack()
        # A user's workers may be threads, of the driver or of one another's process.
        if _process() == self._driver or any(h.name == self._topic for h in logs.logger.handlers):
            return
        handler = _EventHandler(worker, self._topic)
        self._undo.callback(logs.logger.setLevel, logs.logger.level)
        self._undo.callback(logs.logger.removeHandler, handler)
        logs.logger.setLevel(self._level)
        logs.logger.addHandler(handler)

    def teardown(self, worker: Any) -> None:
        self._undo.close()


class _EventHandler(logging.Handler):
    def __init__(self, worker: Any, topic: str) -> None:
        super().__init__()
        self._worker, self.name = worker, topic

    def emit(self, record: logging.LogRecord) -> None:
        text = without_credentials(self.format(record))
        event = {"name": record.name, "level": record.levelno, "text": text}
        self._worker.log_event(self.name, event | {"worker": self._worker.address})


def _process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()
