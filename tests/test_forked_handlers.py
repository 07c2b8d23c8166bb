"""What a parent holds back is its own to send, so a forked child sends at once."""

import pytest

from bridge import Envelope
from bridge.stamps import DispatchAfterCurrentBusStamp
from tests.support.apps import Ping, Pong, local, stored
from tests.support.forks import in_child


def with_files(tmp_path, handler, middleware=()):
    return local(
        handler,
        connections={"default": f"sqlite:///{tmp_path}/shop.db"},
        buses={"main": {"middleware": list(middleware)}},
        transports={"work": f"filesystem://{tmp_path}/queues"},
        routing={Pong: "work"},
    )


@pytest.mark.parametrize(
    ("middleware", "stamps"),
    [(["transaction"], []), ([], [DispatchAfterCurrentBusStamp()])],
    ids=["transaction", "deferred"],
)
def test_what_a_handlers_child_dispatches_is_stored(tmp_path, middleware, stamps):
    def forks(message: Ping):
        assert in_child(lambda: messenger.dispatch(Pong(), *stamps))() == ""

    with with_files(tmp_path, forks, middleware) as messenger:
        messenger.dispatch(Ping())

        assert len(stored(messenger)) == 1


def test_a_child_does_not_add_to_its_parents_chunk(tmp_path):
    def forks(message: Ping, envelope: Envelope):
        assert in_child(lambda: messenger.dispatch(Pong(), *envelope.stamps))() == ""

    with with_files(tmp_path, forks) as messenger:
        messenger.dispatch_many([Ping()])

        assert len(stored(messenger)) == 1
