"""Small applications for tests that need no process of their own."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from bridge import Messenger, NamedMessage
from bridge.worker.failures import Selection
from bridge.worker.stored import StoredMessage

QUICK = {"dsn": "in-memory://", "retry_strategy": {"delay": 1}}


@dataclass(frozen=True)
class Ping(NamedMessage):
    message_name = "test.ping"
    number: int = 0


@dataclass(frozen=True)
class Pong(NamedMessage):
    message_name = "test.pong"
    number: int = 0


def on(*brokers):
    """Run a test on each of these brokers."""
    return pytest.mark.parametrize("broker", brokers, indirect=True)


def local(*subscribers, services=None, **settings):
    config = {"services": services, "messenger": {"subscribers": list(subscribers), **settings}}
    return Messenger.from_dict(config)


def queued(*subscribers, transport=None, **settings):
    """Every message goes through one in-memory queue, named work."""
    defaults = {"transports": {"work": QUICK | (transport or {})}, "routing": {"*": "work"}}
    return local(*subscribers, **defaults | settings)


def stored(messenger, transport="work", queue=None):
    source = messenger.source(transport)
    with source.transport.browse(queue or source.queues[0]) as listing:
        return list(listing.messages)


def failures(messenger, **selection) -> list[StoredMessage]:
    return list(messenger.failures.find(Selection(**selection)))


@contextmanager
def running(messenger, *transports, **settings):
    """A worker in a thread, which is stopped at the end of the block."""
    worker = messenger.worker(*transports, **settings)
    with ThreadPoolExecutor(1) as thread:
        finished = thread.submit(worker.run)
        try:
            yield worker
        finally:
            worker.stop()
        finished.result()


on_databases = on("sqlite", "postgresql", "mysql")
#: For tests on which a pooler, or the differences between MySQL and MariaDB, can bear.
on_all_databases = on("sqlite", "postgresql", "pgbouncer", "mysql", "mysql8")


def into(*targets):
    """Run a test with each of these publish targets."""
    return pytest.mark.parametrize("target", targets, indirect=True)
