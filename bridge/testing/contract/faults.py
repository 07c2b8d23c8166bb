"""Nothing is lost when handlers, workers or the broker fail."""

import os
import signal
import time

import pytest

from bridge.testing.probe import Probe
from bridge.testing.rig import Rig, take, wait_until
from bridge.transports.base import Packet
from bridge.worker.failures import Selection


class FaultContract:
    def test_a_failure_is_parked_and_replayed_to_its_own_queue(self, rig: Rig) -> None:
        messenger = rig.open({"all": rig.exchange({"a": ["#"], "b": ["#"]})})
        messenger.dispatch(Probe(1, failures=9, fails_in="-b"))
        messenger.consume(until_empty=True)

        [parked] = messenger.failures.find(Selection())
        described = parked.as_dict({})
        assert (described["error"], described["attempts"]) == ("RuntimeError: probe 1 failed", 4)
        wait_until(lambda: list(messenger.failures.retry(Selection(ids=[parked.id]))))

        counts = [
            messenger.transport("all").count(rig.name(q)).ready for q in ("a", "b", "b.error")
        ]
        assert counts == [0, 1, 0]

    def test_undecodable_messages_are_parked_byte_for_byte(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        bad = {b"\xff\x00\xfe": "probe.sent", b'{"number":"x"}': "probe.sent", b"{}": "unknown"}
        packets = [Packet(body, {"type": name, "X-Trace": "7"}) for body, name in bad.items()]
        messenger.transport("work").send(packets)
        messenger.dispatch(Probe(1))

        messenger.consume(until_empty=True)

        parked = [message.delivery for message in messenger.failures.find(Selection())]
        assert {delivery.body: delivery.headers["type"] for delivery in parked} == bad
        assert [delivery.headers["X-Trace"] for delivery in parked] == ["7"] * 3
        assert rig.numbers() == [1]


class LeaseContract:
    def test_an_expired_claim_passes_on_and_its_owner_loses_all_rights(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work", lease=2)})
        messenger.dispatch(Probe(1))
        former, current = (rig.receiver(messenger, "work", "work") for _ in range(2))
        claimed_at = time.monotonic()
        stale = take(former, 1)

        [taken_over] = take(current, 1)
        assert time.monotonic() - claimed_at >= 2
        assert taken_over.redelivered
        assert former.renew(stale) == stale
        assert former.record_crash(stale[0]) is None
        former.release(stale)
        former.ack(stale)

        assert current.renew([taken_over]) == []
        assert messenger.transport("work").count(rig.name("work")) == (0, 0, 1)
        current.ack([taken_over])
        assert messenger.transport("work").count(rig.name("work")) == (0, 0, 0)


class ProcessContract:
    def test_competing_workers_handle_each_message_once(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        messenger.dispatch_many(Probe(number, gate="go") for number in range(600))
        workers = [rig.start("consume", "--until-empty") for _ in range(3)]

        wait_until(lambda: len({entry["pid"] for entry in rig.entries("started")}) == 3)
        rig.open_gate("go")

        assert [worker.wait() for worker in workers] == [0, 0, 0]
        assert sorted(rig.numbers()) == list(range(600))

    @pytest.mark.filterwarnings("ignore:.*fork.*")
    def test_a_forked_child_and_its_parent_both_send(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work")})
        messenger.dispatch(Probe(0))

        if (child := os.fork()) == 0:
            try:
                for number in range(1, 30):
                    messenger.dispatch(Probe(number))
                messenger.close()
                os._exit(0)
            finally:
                os._exit(1)
        for number in range(30, 60):
            messenger.dispatch(Probe(number))
        assert os.waitpid(child, 0)[1] == 0
        messenger.dispatch(Probe(60))
        messenger.consume(until_empty=True)

        assert sorted(rig.numbers()) == list(range(61))

    def test_what_a_killed_worker_held_is_delivered_again(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work", lease=2)})
        messenger.dispatch_many(Probe(n, gate="go" if n == 150 else "") for n in range(300))
        worker = rig.start("consume")
        wait_until(lambda: 150 in rig.numbers("started"))

        worker.kill()
        rig.open_gate("go")
        rig.start("consume")

        wait_until(lambda: set(rig.numbers()) == set(range(300)))
        assert not list(messenger.failures.find(Selection()))

    def test_a_handler_that_outlasts_the_lease_runs_once(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work", lease="2s", heartbeat="2s")})
        messenger.setup_transports()
        workers = [rig.start("consume") for _ in range(2)]
        wait_until(lambda: all("Consuming" in rig.log_of(worker) for worker in workers))

        messenger.dispatch(Probe(1, seconds=7))
        wait_until(rig.numbers)
        for worker in workers:
            worker.send_signal(signal.SIGTERM)

        assert [worker.wait() for worker in workers] == [0, 0]
        assert messenger.consume(until_empty=True) == 0
        assert rig.numbers("started") == [1]

    def test_a_message_that_kills_workers_is_parked_after_five(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.queue("work", lease=2)})
        messenger.dispatch_many(Probe(number, kills=number == 40) for number in range(80))
        worker = rig.start("consume")

        def is_settled() -> bool:
            nonlocal worker
            if worker.poll() is not None:
                worker = rig.start("consume")
            is_parked = messenger.transport("work").count(rig.name("work.error")).ready
            return bool(is_parked) and len(set(rig.numbers())) == 79

        wait_until(is_settled, timeout=120)

        assert rig.numbers("started").count(40) == 5
        [parked] = messenger.failures.find(Selection())
        assert "died" in str(parked.error)


class RestartContract:
    def test_senders_and_workers_outlast_a_restart(self, rig: Rig) -> None:
        assert rig.broker.restart
        transports = {"out": rig.exchange({}), "in": rig.exchange({"in": ["#"]}, lease=2)}
        messenger = rig.open(transports)
        messenger.setup_transports()
        messenger.dispatch_many(Probe(number, gate="go") for number in range(20))
        worker = rig.start("consume")
        wait_until(lambda: rig.numbers("started"))

        rig.broker.restart()
        rig.open_gate("go")
        messenger.dispatch(Probe(20))

        wait_until(lambda: set(rig.numbers()) == set(range(21)))
        worker.send_signal(signal.SIGTERM)
        assert worker.wait() == 0
