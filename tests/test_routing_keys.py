import pytest

from bridge import InvalidMessage
from bridge.headers import ROUTING_KEY
from bridge.routing import (
    AppIdRoutingKeyResolver,
    ChainRoutingKeyResolver,
    LocaleRoutingKeyResolver,
)
from bridge.stamps import RoutingKeyStamp
from tests.support.apps import Ping, Pong, failures, queued, stored


def topic(queues=None, exchange=None, **options):
    exchange = {"name": "events", "type": "topic", **(exchange or {})}
    return {"options": {"exchange": exchange, "queues": queues, **options}}


EVERYTHING = {"all": {"binding_keys": ["#"]}}


def keys(messenger):
    return [delivery.headers[ROUTING_KEY] for delivery in stored(messenger)]


def test_resolvers_chain_from_the_outside_in():
    chain = ChainRoutingKeyResolver(
        [LocaleRoutingKeyResolver(lambda: "pl"), AppIdRoutingKeyResolver("shop")]
    )

    assert chain.resolve(Ping()) == "pl.shop.test.ping"
    assert AppIdRoutingKeyResolver("").resolve(Ping()) == "test.ping"


def test_a_bus_without_the_middleware_gives_the_same_key():
    buses = {"plain": None, "shared": {"middleware": ["messenger.bridge.middleware.routing_key"]}}
    messenger = queued(
        transport=topic(EVERYTHING), routing_key_prefix="pl", buses=buses, default_bus="plain"
    )

    messenger.dispatch(Ping())
    messenger.bus("shared").dispatch(Ping())
    messenger.bus("shared").dispatch(Ping(), RoutingKeyStamp("by.hand"))

    assert keys(messenger) == ["pl.test.ping", "pl.test.ping", "by.hand"]


def test_the_default_key_comes_before_the_built_in_resolver():
    messenger = queued(transport=topic(EVERYTHING, {"default_publish_routing_key": "fixed"}))

    messenger.dispatch(Ping())

    assert keys(messenger) == ["fixed"]


def test_a_key_past_255_bytes_is_refused():
    with pytest.raises(InvalidMessage, match="255 bytes"):
        queued(transport=topic(EVERYTHING)).dispatch(Ping(), RoutingKeyStamp("ż" * 128))


def test_unrouted_messages_warn_once_for_each_key(caplog):
    messenger = queued(transport=topic())

    messenger.dispatch_many([Ping(), Ping(), Pong()])

    assert len(caplog.records) == 2
    assert "failed:retry --transport work" in caplog.text
    assert failures(messenger) == []
    assert len(failures(messenger, transport="work")) == 3


def test_unrouted_messages_can_be_dropped():
    messenger = queued(transport=topic(unrouted="drop"))

    messenger.dispatch(Ping())

    assert failures(messenger, transport="work") == []


def test_a_growing_pile_of_unrouted_messages_is_kept_and_reported(caplog):
    messenger = queued(transport=topic())

    for _ in range(9):
        messenger.dispatch_many([Ping()] * 500)

    sizes = [record.args[1] for record in caplog.records if "holds" in record.msg]
    assert sizes == [1000, 2000, 4000]
    assert len(stored(messenger, queue="events.unrouted")) == 4500


def test_past_the_unrouted_limit_the_oldest_messages_give_way():
    transport = topic()
    transport["options"]["unrouted_limit"] = 3
    messenger = queued(transport=transport)

    for number in range(5):
        messenger.dispatch(Ping(number))

    kept = stored(messenger, queue="events.unrouted")
    assert [delivery.body for delivery in kept] == [b'{"number":%d}' % n for n in (2, 3, 4)]
