"""Messages arrive whole, in order, on time and once."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bridge.headers import Headers
from bridge.stamps import DelayStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import Rig, take, wait_until
from bridge.transports.base import Packet


class DeliveryContract:
    @pytest.mark.parametrize(
        "text", ["Zażółć 日本 😀 \0 \\ \"' %s ?", "ż" * 500_000], ids=["non-ascii", "large"]
    )
    def test_a_message_arrives_whole(self, rig: Rig, text: str) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        messenger.dispatch(Probe(1, text))

        assert messenger.consume(until_empty=True) == 1
        assert [entry["text"] for entry in rig.entries()] == [text]
        assert messenger.transport("work").count(rig.name("work")).ready == 0

    def test_any_bytes_and_headers_arrive_unchanged(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        sent: list[tuple[bytes, Headers]] = [
            (bytes(range(256)), {"X-Name": "żółw 😀", "count": 7}),
            (b"", {"X-Empty": ""}),
            ("😀 \r\n".encode(), {"a.b$c": "1"}),
        ]
        messenger.transport("work").send([Packet(body, dict(headers)) for body, headers in sent])

        received = take(rig.receiver(messenger, "work", "work"), 3)

        for delivery, (body, headers) in zip(received, sent, strict=True):
            assert delivery.body == body
            assert delivery.headers.items() >= headers.items()

    def test_one_worker_keeps_the_order_of_a_queue(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        messenger.dispatch_many(Probe(number) for number in range(700))
        messenger.dispatch(Probe(700))

        assert messenger.consume(limit=300) == 300
        assert messenger.consume(until_empty=True) == 401
        assert rig.numbers() == list(range(701))

    def test_released_messages_keep_their_place_and_count_no_crash(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        messenger.transport("work").send([Packet(b"%d" % n, {"n": n}) for n in range(5)])
        receiver = rig.receiver(messenger, "work", "work")

        receiver.release(take(receiver, 3))
        again = take(receiver, 5)

        assert [delivery.body for delivery in again] == [b"0", b"1", b"2", b"3", b"4"]
        assert not any(delivery.redelivered or delivery.crashes for delivery in again)

    def test_a_delay_is_never_early_and_waits_behind_no_longer_one(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        messenger.dispatch(Probe(1), DelayStamp(3_600_000))
        sent_at = time.time()
        messenger.dispatch_many([Probe(2), Probe(2)], DelayStamp(1300))
        messenger.dispatch(Probe(3))

        messenger.consume(limit=3)

        assert sorted(rig.numbers()) == [2, 2, 3]
        assert all(e["time"] >= sent_at + 1.3 for e in rig.entries() if e["number"] == 2)
        assert messenger.consume(until_empty=True) == 0

    def test_messages_are_counted_by_state(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        transport = messenger.transport("work")
        assert transport.count(rig.name("work")).ready == 0
        messenger.dispatch_many(Probe(number) for number in range(5))
        messenger.dispatch(Probe(5), DelayStamp(3_600_000))

        take(rig.receiver(messenger, "work", "work"), 2)

        wait_until(lambda: transport.count(rig.name("work")).ready == 3)
        assert transport.count(rig.name("work")) in [(3, 1, 2), (3, None, None)]

    def test_listing_loses_nothing_and_removes_only_what_is_asked(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        transport = messenger.transport("work")
        messenger.dispatch_many(Probe(number) for number in range(450))

        with transport.browse(rig.name("work")) as listing:
            listed = list(listing.messages)
            listing.remove(listed[100:])
        wait_until(lambda: transport.count(rig.name("work")).ready == 100)
        messenger.consume(until_empty=True)

        assert len(listed) == 450
        assert sorted(rig.numbers()) == list(range(100))

    def test_threads_can_share_a_messenger(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(messenger.dispatch, map(Probe, range(120))))
        messenger.consume(until_empty=True)

        assert sorted(rig.numbers()) == list(range(120))
