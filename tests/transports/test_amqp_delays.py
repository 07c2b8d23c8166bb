"""No deletion, policy or kill makes a delayed message vanish, or lets it through early."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import amqp
import pytest

from bridge import TransportError
from bridge.errors import TransportMisconfigured
from bridge.stamps import DelayStamp, PriorityStamp, RoutingKeyStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import wait_until
from bridge.transports.amqp.queues import QUORUM
from bridge.worker.failures import Selection
from tests.support.apps import failures
from tests.support.rabbitmq import OnRabbitMq
from tests.support.servers import RabbitMq, RabbitMq4


def ready(messenger, queue):
    return next(iter(messenger.sources.values())).transport.count(queue).ready


class TestRabbitMq(OnRabbitMq):
    @pytest.fixture
    def own_line(self, rig):
        """Options for a delay line that this test may break."""
        return {"delay": {"exchange_name": rig.name("delays")}}

    def set_policy(self, server, rig, **definition):
        settings = json.dumps({key.replace("_", "-"): it for key, it in definition.items()})
        server.control("set_policy", rig.name("policy"), rig.name(""), settings)

    def test_what_falls_due_without_its_queue_is_shown_and_then_handled(self, rig, channel):
        messenger = rig.open({"work": rig.queue("work"), "other": rig.queue("other")})
        messenger.setup_transports()
        messenger.dispatch_many(map(Probe, range(40)), DelayStamp(1000))
        channel.queue_delete(rig.name("work"))

        wait_until(lambda: len(failures(messenger, transport="work")) == 40)
        assert "was deleted" in failures(messenger)[0].error
        assert failures(messenger, transport="other") == []
        assert "delays.stranded" in rig.run("stats").stdout
        messenger.consume("work", limit=40)

        assert sorted(rig.numbers()) == list(range(40))
        assert failures(messenger) == []

    def test_a_deleted_stage_lets_nothing_through_early(self, rig, channel, own_line):
        messenger = rig.open({"work": rig.exchange({"work": ["#"]}, **own_line)})
        messenger.setup_transports()
        sent_at = time.time()
        messenger.dispatch(Probe(1), DelayStamp(1600 + 800))
        channel.queue_delete(rig.name("delays.wait.800ms"))

        [stranded] = wait_until(lambda: failures(messenger))
        [(_, problem)] = wait_until(lambda: [*messenger.failures.retry(Selection([stranded.id]))])
        channel.queue_delete(rig.name("delays.wait.3276800ms"))
        messenger.dispatch(Probe(2), DelayStamp(3_276_800))
        messenger.consume(limit=1)

        assert problem is None
        assert rig.numbers() == [1]
        assert rig.entries()[0]["time"] >= sent_at + 2.4
        assert ready(messenger, rig.name("delays.wait.3276800ms")) == 1

    def test_what_falls_due_on_a_fanout_without_queues_is_kept(self, rig):
        options = {"exchange": {"name": rig.name("events")}, "queues": []}
        messenger = rig.open({"out": rig.exchange({}) | {"options": options}})

        messenger.dispatch(Probe(1), DelayStamp(50))

        [kept] = wait_until(lambda: failures(messenger, transport="out"))
        assert "none of the bindings" in kept.error

    def test_dropping_unrouted_messages_holds_up_no_others(self, rig):
        messenger = rig.open({"work": rig.exchange({"work": ["other"]}, unrouted="drop")})
        messenger.dispatch_many(map(Probe, range(100)), DelayStamp(50))
        bound = rig.open({"work": rig.exchange({"work": ["#"]}, unrouted="drop")})
        wait_until(lambda: not ready(messenger, "delays.wait.50ms"))

        bound.dispatch(Probe(100), DelayStamp(200))

        wait_until(lambda: bound.consume(until_empty=True) and 100 in rig.numbers())
        assert ready(messenger, rig.name("events.unrouted")) == 0

    def test_a_policy_that_rejects_on_overflow_stops_no_delay(self, rig, server, own_line):
        self.set_policy(server, rig, max_length=8_000_000, overflow="reject-publish")
        messenger = rig.open({"work": rig.queue("work", **own_line)})

        messenger.dispatch_many(map(Probe, range(100)), DelayStamp(200))

        wait_until(lambda: ready(messenger, rig.name("work")) == 100)

    def test_a_policy_that_expires_messages_makes_no_delay_early(self, rig, server, own_line):
        server.control("set_policy", rig.name("ttl"), rig.name("delays.w"), '{"message-ttl": 300}')
        messenger = rig.open({"work": rig.queue("work", **own_line)})
        messenger.dispatch(Probe(1), DelayStamp(51_200))
        wait_until(lambda: ready(messenger, rig.name("work")))

        messenger.dispatch(Probe(2))
        messenger.consume(limit=1)

        assert rig.numbers() == [2]
        wait_until(lambda: ready(messenger, rig.name("work")) == 1)

    def test_a_full_queue_holds_up_only_its_own_delays(self, rig):
        small = rig.queue("small")
        full = {"arguments": {"x-max-length": 1, "x-overflow": "reject-publish"}}
        small["options"]["queues"] = {rig.name("small"): full}
        rig.open({"small": small}).dispatch_many(map(Probe, range(80)), DelayStamp(200))
        other = rig.open({"other": rig.queue("other")})

        other.dispatch_many(map(Probe, range(10)), DelayStamp(200))

        wait_until(lambda: ready(other, rig.name("other")) == 10)

    def test_a_full_subscriber_holds_up_no_other_on_its_exchange(self, rig):
        transport = rig.exchange({"full": ["#"], "fine": ["probe.*"]})
        bounded = {"x-max-length": 1, "x-overflow": "reject-publish"}
        transport["options"]["queues"][rig.name("full")]["arguments"] = bounded
        messenger = rig.open({"out": rig.exchange({}), "in": transport})
        messenger.setup_transports()

        messenger.dispatch_many(map(Probe, range(100)), DelayStamp(50))

        wait_until(lambda: ready(messenger, rig.name("fine")) == 100)
        messenger.consume("in", queues=[rig.name("full")], limit=1)
        messenger.dispatch(Probe(100), RoutingKeyStamp("undelayed"))
        messenger.consume("in", queues=[rig.name("full")], limit=1)
        assert [entry["key"] for entry in rig.entries()] == ["probe.sent", "undelayed"]

    def test_a_worker_declares_a_deleted_exchange_of_the_line_again(self, rig, channel, own_line):
        messenger = rig.open({"work": rig.queue("work", **own_line)})
        messenger.setup_transports()
        junction = rig.name("delays.wait.800ms.next")
        channel.exchange_delete(junction)

        messenger.consume(until_empty=True)

        channel.exchange_declare(junction, "headers", passive=True)

    def test_an_urgent_message_waits_apart_from_others_and_keeps_its_priority(self, rig):
        """In a stage that they shared, RabbitMQ 4 would let nothing expire before it."""
        transport = rig.queue("work")
        transport["options"]["queues"] = {rig.name("work"): {"arguments": {"x-max-priority": 9}}}
        messenger = rig.open({"work": transport})

        messenger.dispatch(Probe(0), DelayStamp(50 << 20), PriorityStamp(5))
        for priority in (1, 9):
            messenger.dispatch(Probe(priority), DelayStamp(50), PriorityStamp(priority))
        wait_until(lambda: ready(messenger, rig.name("work")) == 2)
        messenger.consume(limit=2)

        assert rig.numbers() == [9, 1]
        assert ready(messenger, f"delays.wait-urgent.{50 << 20}ms") == 1

    def test_setup_creates_the_line_and_without_it_nothing_is_confirmed(self, rig, channel):
        messenger = rig.open({"work": rig.queue("work", auto_setup=False)})
        messenger.setup_transports()
        messenger.dispatch(Probe(1), DelayStamp(50))
        messenger.consume(limit=1)
        channel.queue_delete(f"delays.to.{rig.name('work')}")
        messenger.close()

        with pytest.raises(TransportMisconfigured, match="setup-transports"):
            messenger.dispatch(Probe(2), DelayStamp(50))


class TestRabbitMq4(TestRabbitMq):
    broker_name = "rabbitmq4"


@pytest.mark.parametrize("kind", [RabbitMq, RabbitMq4])
def test_a_kill_at_the_first_send_loses_nothing_and_wedges_nothing(rig, own_server, kind):
    server = own_server(kind())
    work = rig.queue("work") | {"dsn": server.dsn}
    work["options"]["queues"] = {rig.name("work"): {"arguments": QUORUM}}
    messenger = rig.open({"work": work})

    def queue_exists():
        with server.connect() as connection, suppress(amqp.NotFound):
            return connection.channel().queue_declare(rig.name("work.error"), passive=True)

    # First while the queues are being created, and then at the first confirmation.
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(messenger.dispatch, Probe(-1))
        wait_until(queue_exists)
        server.kill()
        assert isinstance(sending.exception(), TransportError)
    server.start()
    messenger.dispatch_many(map(Probe, range(500)), DelayStamp(1000))
    server.kill()
    server.start()
    messenger.dispatch(Probe(500, failures=9))
    rig.start("consume")

    wait_until(lambda: set(rig.numbers()) == set(range(500)))
    wait_until(lambda: ready(messenger, rig.name("work.error")) == 1)
