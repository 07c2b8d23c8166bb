"""Services whose factory yields."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, asynccontextmanager, closing, contextmanager

import pytest

from bridge import ConfigError, MessageBus
from tests.support.apps import Ping, Pong, local, queued, stored


class Client:
    is_closed = False

    def close(self):
        self.is_closed = True


def generator() -> Iterator[Client]:
    client = Client()
    yield client
    client.close()


def annotated() -> AbstractContextManager[Client]:
    return closing(Client())


class Pool:
    @contextmanager
    def lend(self):
        yield from generator()


def use(message: Ping, client: Client):
    return client


@pytest.mark.parametrize(
    "definition",
    [
        {"factory": generator},
        {"factory": contextmanager(generator)},
        {"factory": annotated},
        {"factory": ["@pool", "lend"], "class": Client},
    ],
)
def test_handlers_share_what_a_factory_yields_until_the_messenger_closes(definition):
    with local(use, services={"client": definition, "pool": Pool}) as messenger:
        client = messenger.query(Ping())
        assert messenger.query(Ping()) is client
        assert not client.is_closed

    assert client.is_closed


def test_services_close_once_in_reverse_order_even_if_one_fails():
    closed = []

    def resource(name, needs=None):
        yield name
        closed.append(name)
        if name == "middle":
            raise OSError("stuck")

    messenger = local(
        services={
            "outer": {"factory": resource, "arguments": ["outer", "@middle"]},
            "middle": {"factory": resource, "arguments": ["middle", "@inner"]},
            "inner": {"factory": resource, "arguments": ["inner"]},
            "unused": {"factory": resource, "arguments": ["unused"]},
        }
    )
    messenger.services.get("outer")

    with pytest.raises(OSError, match="stuck"):
        messenger.close()
    messenger.close()

    assert closed == ["outer", "middle", "inner"]


def test_a_service_may_dispatch_as_it_closes():
    def buffer(bus: MessageBus):
        yield []
        bus.dispatch(Pong())

    with queued(services={"buffer": {"factory": buffer}}) as messenger:
        messenger.services.get("buffer")

    assert len(stored(messenger)) == 1


def test_a_service_that_merely_is_a_context_manager_is_not_entered():
    messenger = local(services={"lock": {"factory": lambda: threading.Lock()}})

    assert not messenger.services.get("lock").locked()


async def async_generator():
    yield Client()


async def coroutine():
    return Client()


@pytest.mark.parametrize(
    ("definition", "fix"),
    [
        ({"factory": generator, "shared": False}, "Remove `shared: false`"),
        ({"factory": async_generator}, "Make it a plain function"),
        ({"factory": asynccontextmanager(async_generator)}, "Make it a plain function"),
        ({"factory": coroutine}, "Make it a plain function"),
    ],
)
def test_a_factory_that_cannot_be_opened_or_closed_is_refused_at_load(definition, fix):
    with pytest.raises(ConfigError, match=fix):
        local(services={"client": definition})
