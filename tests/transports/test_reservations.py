"""What a replay has in hand, on the brokers that keep that beside their claims."""

from contextlib import ExitStack

import pytest

from bridge.stamps import DelayStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import take, wait_until
from tests.support.apps import on, stored

pytestmark = on("redis", "mongodb", "filesystem")


@pytest.fixture
def messenger(rig):
    return rig.open({"work": rig.queue("work")})


def reserve(rig, messenger, stack, count=None):
    listing = stack.enter_context(messenger.transport("work").browse(rig.name("work")))
    return stack.enter_context(listing.reserve([*listing.messages][:count]))


def test_the_reservation_of_a_killed_replay_ends_by_itself(rig, messenger):
    messenger.dispatch(Probe(1))

    assert messenger.transport("work")._reserve(stored(messenger), 0.2)

    assert take(rig.receiver(messenger, "work", "work"), 1)


def test_an_ended_reservation_neither_ends_a_delay_nor_frees_the_next_one(rig, messenger):
    transport = messenger.transport("work")
    messenger.dispatch(Probe(1), DelayStamp(3_600_000))
    receiver = rig.receiver(messenger, "work", "work")
    overdue = transport._reserve(stored(messenger), 0.001)

    wait_until(lambda: not receiver.receive(1, 0) and transport._reserve(stored(messenger), 60))
    transport._unreserve(overdue)

    assert not transport._reserve(stored(messenger), 60)


def test_workers_go_on_with_the_messages_behind_reserved_ones(rig, messenger):
    messenger.dispatch_many(map(Probe, range(5)))

    with ExitStack() as stack:
        reserve(rig, messenger, stack, 3)
        messenger.consume(until_empty=True)
    messenger.consume(until_empty=True)

    assert rig.numbers() == [3, 4, 0, 1, 2]


def test_a_message_that_a_worker_holds_cannot_be_reserved(rig, messenger):
    messenger.dispatch(Probe(1))
    listed_before = stored(messenger)

    take(rig.receiver(messenger, "work", "work"), 1)

    assert not messenger.transport("work")._reserve(listed_before, 60)
    assert not messenger.transport("work")._reserve(stored(messenger), 60)


def test_a_message_whose_worker_died_is_still_a_suspect_after_a_reservation(rig, messenger):
    messenger.dispatch(Probe(1))
    take(rig.receiver(rig.open({"work": rig.queue("work", lease=0.01)}), "work", "work"), 1)

    with ExitStack() as stack:
        wait_until(lambda: reserve(rig, messenger, stack))

    [returned] = take(rig.receiver(messenger, "work", "work"), 1)
    assert returned.redelivered
