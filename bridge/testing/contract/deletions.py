"""Workers and senders go on when a queue, exchange or binding is deleted under them."""

import signal

import pytest

from bridge.messenger import Messenger
from bridge.stamps import DelayStamp, RoutingKeyStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import Rig, wait_until
from bridge.worker.failures import Selection


def _open(rig: Rig) -> Messenger:
    # On SQL, deleting a queue means dropping a table, which other tests must not share.
    table = rig.name("messages").replace("-", "_")
    sending = rig.exchange({}, table_name=table)
    receiving = rig.exchange({"in": ["probe.*"]}, table_name=table)
    return rig.open({"out": sending, "in": receiving})


def _send_in_every_way(messenger: Messenger, first: int) -> set[int]:
    messenger.dispatch(Probe(first))
    messenger.dispatch(Probe(first + 1), DelayStamp(200))
    messenger.dispatch(Probe(first + 2, failures=2))
    messenger.dispatch_many(Probe(first + number) for number in range(3, 10))
    return set(range(first, first + 10))


class DeletionContract:
    @pytest.mark.parametrize("part", ["queue", "exchange", "binding"])
    def test_a_running_worker_and_sender_outlast_a_deletion(self, rig: Rig, part: str) -> None:
        assert rig.broker.delete
        messenger = _open(rig)
        messenger.setup_transports()
        worker = rig.start("consume")
        sent = _send_in_every_way(messenger, 0)
        wait_until(lambda: set(rig.numbers()) == sent)

        rig.broker.delete(messenger.transport("in"), part)
        sent |= _send_in_every_way(messenger, 10)

        def are_all_handled() -> bool:
            # What is sent before the worker has mended things is kept, and needs a replay.
            list(messenger.failures.retry(Selection(transport="out")))
            return set(rig.numbers()) == sent

        wait_until(are_all_handled)
        sent |= _send_in_every_way(messenger, 20)
        wait_until(lambda: set(rig.numbers()) == sent)
        worker.send_signal(signal.SIGTERM)
        assert worker.wait() == 0
        assert not list(messenger.failures.find(Selection()))

    def test_a_running_worker_does_not_undo_a_prune(self, rig: Rig) -> None:
        older = rig.open({"in": rig.exchange({"in": ["old", "kept"]})})
        older.dispatch(Probe(0), RoutingKeyStamp("old"))
        rig.start("consume")
        wait_until(rig.numbers)
        newer = rig.open({"out": rig.exchange({}), "in": rig.exchange({"in": ["kept"]})})
        newer.setup_transports()

        assert newer.transport("in").prune() == [(rig.name("in"), "old")]
        # Before it has handled this one, the worker has checked its bindings and sent a retry.
        newer.dispatch(Probe(1, failures=1), RoutingKeyStamp("kept"), DelayStamp(2500))
        wait_until(lambda: 1 in rig.numbers())
        newer.dispatch(Probe(2), RoutingKeyStamp("old"))

        assert newer.transport("out").count(rig.name("events.unrouted")).ready == 1
