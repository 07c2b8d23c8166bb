"""Looking at a queue changes nothing, and two who replay it share the work."""

from concurrent.futures import ThreadPoolExecutor

from bridge.messenger import Messenger
from bridge.routing.copies import parked_copy
from bridge.testing.probe import Probe
from bridge.testing.rig import Rig, take, wait_until
from bridge.transports.base import Delivery
from bridge.worker.failures import Selection


def _park(rig: Rig, messenger: Messenger, count: int) -> None:
    sender = messenger.source("work").sender
    copies = []
    for number in range(count):
        packet = sender.pack_new(Probe(number))
        failed = Delivery(packet.body, packet.headers, rig.name("work"), None)
        copies.append(parked_copy(failed, RuntimeError("no"), "work", rig.name("work.error")))
    sender.deliver(copies)


def _await_ready(rig: Rig, messenger: Messenger, queue: str, count: int) -> None:
    """Some brokers take a moment to put back what a listing has held."""
    wait_until(lambda: messenger.transport("work").count(rig.name(queue)).ready == count, 20)


class LookingContract:
    def test_listing_parked_messages_25_times_changes_nothing(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        _park(rig, messenger, 300)
        ids = [message.id for message in messenger.failures.find(Selection())]

        for _ in range(24):
            _await_ready(rig, messenger, "work.error", 300)
            listed = [message.id for message in messenger.failures.find(Selection())]
            assert sorted(listed) == sorted(ids)
        _await_ready(rig, messenger, "work.error", 300)
        list(messenger.failures.retry(Selection()))
        messenger.consume(until_empty=True)

        assert sorted(rig.numbers()) == list(range(300))

    def test_peeking_25_times_keeps_the_order_and_parks_nothing(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        messenger.dispatch_many(map(Probe, range(150)))

        for _ in range(25):
            _await_ready(rig, messenger, "work", 150)
            with messenger.transport("work").browse(rig.name("work")) as listing:
                next(listing.messages)
        _await_ready(rig, messenger, "work", 150)
        messenger.consume(until_empty=True)

        assert rig.numbers() == list(range(150))

    def test_two_replays_at_once_repeat_nothing(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        _park(rig, messenger, 500)

        def replay(_: int) -> int:
            outcomes = messenger.failures.retry(Selection(), per_second=500)
            return sum(problem is None for _, problem in outcomes)

        with ThreadPoolExecutor(2) as threads:
            replayed = sum(threads.map(replay, range(2)))
        messenger.consume(until_empty=True)

        assert replayed == 500
        assert sorted(rig.numbers()) == list(range(500))

    def test_a_reserved_message_goes_to_nobody_else_and_returns_unharmed(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        transport, queue = messenger.transport("work"), rig.name("work")
        messenger.dispatch(Probe(1))
        receiver = rig.receiver(messenger, "work", "work")

        with transport.browse(queue) as listing, listing.reserve([*listing.messages]) as ours:
            assert len(ours) == 1
            assert receiver.receive(1, 0) == []
            with transport.browse(queue) as other, other.reserve([*other.messages]) as theirs:
                assert not theirs

        [returned] = take(receiver, 1)
        assert returned.body == ours[0].body
        assert returned.crashes == 0

    def test_a_failure_that_cannot_be_replayed_can_still_be_removed(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        stray = Delivery(b"{}", {}, "elsewhere", None)
        copy = parked_copy(stray, RuntimeError("no"), "work", rig.name("work.error"))
        messenger.transport("work").send([copy])

        [(_, problem)] = messenger.failures.retry(Selection())
        assert "elsewhere" in str(problem)
        _await_ready(rig, messenger, "work.error", 1)
        [(_, problem)] = messenger.failures.remove(Selection())

        assert problem is None
        assert not list(messenger.failures.find(Selection()))
