"""Listeners that stop a worker when its messages have failed too often or used too much memory."""

from collections.abc import Iterator
from itertools import count

from bridge.worker.events import Listener, MessageFailed, MessageHandled, WorkerEvent
from bridge.worker.settings import WorkerSettings


def limit_listeners(settings: WorkerSettings) -> Iterator[tuple[type, Listener]]:
    if failure_limit := settings.failure_limit:
        failures = count(1)

        def count_failure(event: MessageFailed) -> None:
            if next(failures) >= failure_limit:
                event.worker.stop("the failure limit was reached")

        yield MessageFailed, count_failure

    if memory_limit := settings.memory_limit:
        import psutil

        process = psutil.Process()

        def check_memory(event: WorkerEvent) -> None:
            if process.memory_info().rss > memory_limit:
                event.worker.stop("the memory limit was reached")

        yield MessageHandled, check_memory
        yield MessageFailed, check_memory
