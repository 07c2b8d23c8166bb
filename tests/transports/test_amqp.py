import json
import signal
import struct
from functools import partial

import amqp
import pytest

from bridge import TransportError
from bridge.errors import TransportMisconfigured
from bridge.stamps import DelayStamp, HeadersStamp, PriorityStamp, RoutingKeyStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import take, wait_until
from bridge.transports import Packet
from bridge.transports.amqp.queues import QUORUM
from tests.support.apps import failures, stored
from tests.support.rabbitmq import OnRabbitMq
from tests.support.servers import free_port


class TestRabbitMq(OnRabbitMq):
    def test_tls_checks_the_authority_and_the_host_name(self, rig, server):
        def through(host, **options):
            dsn = f"amqps://{host}:{server.tls_port}"
            return rig.open({"work": rig.queue("work", **options) | {"dsn": dsn}})

        trusted = through("localhost", cacert=str(server.authority))
        trusted.dispatch(Probe(1, "x" * 300_000))
        assert trusted.consume(until_empty=True) == 1
        with pytest.raises(TransportMisconfigured, match="mismatch"):
            through("127.0.0.1", cacert=str(server.authority)).dispatch(Probe(2))
        with pytest.raises(TransportMisconfigured, match="certificate verify failed"):
            through("localhost").dispatch(Probe(3))

    def test_a_wrong_password_stops_the_worker(self, rig, server):
        rig.open({"work": f"amqp://guest:hunter2@127.0.0.1:{server.port}"})

        finished = rig.run("consume")

        assert (finished.returncode, "ACCESS_REFUSED" in finished.stderr) == (1, True)
        assert "hunter2" not in finished.stderr

    def test_the_next_host_is_tried(self, rig, server):
        dsn = f"amqp://guest:guest@127.0.0.1:{free_port()},127.0.0.1:{server.port}/%2f"
        messenger = rig.open({"work": rig.queue("work") | {"dsn": dsn}})

        messenger.dispatch(Probe(1))

        assert messenger.consume(until_empty=True) == 1

    def test_a_send_to_a_frozen_broker_ends_and_the_next_one_arrives(self, rig, server):
        messenger = rig.open({"work": rig.queue("work", confirm_timeout="2s")})
        messenger.dispatch(Probe(1))

        server.signal_all(signal.SIGSTOP)
        try:
            with pytest.raises(TransportError, match="did not answer"):
                messenger.dispatch(Probe(2))
        finally:
            server.signal_all(signal.SIGCONT)
        messenger.dispatch(Probe(3))
        messenger.consume(until_empty=True)

        assert {1, 3} <= set(rig.numbers())

    def test_a_memory_alarm_ends_a_send_and_stops_no_worker(self, rig, server):
        messenger = rig.open({"work": rig.exchange({"work": ["#"]}, send_timeout=2)})
        messenger.dispatch(Probe(1))
        crashed = rig.receiver(messenger, "work", "work")
        take(crashed, 1)
        crashed.close()
        classic, replicated = rig.open({"work": rig.queue("classic")}), rig.queue("quorum")
        replicated["options"]["queues"][rig.name("quorum")] = {"arguments": QUORUM}
        quorum = rig.open({"work": replicated})
        for other in (classic, quorum):
            other.dispatch(Probe(0))

        server.control("set_vm_memory_high_watermark", "0.000001")
        try:
            with pytest.raises(TransportError, match="short of memory"):
                wait_until(lambda: messenger.dispatch(Probe(2)) is None)
            with pytest.raises(TransportError, match="Cannot list"):
                stored(quorum)
            assert len(stored(classic)) == 1
            messenger.close()
            messenger.consume(limit=1)
            assert rig.numbers() == [1]
        finally:
            server.control("set_vm_memory_high_watermark", "0.6")

    def test_a_worker_outlasts_the_servers_consumer_timeout(self, rig, server):
        def limit(milliseconds, tick):
            setting = "application:set_env(rabbit, {}, {})".format
            both = setting("consumer_timeout", milliseconds), setting("channel_tick_interval", tick)
            server.control("eval", f"{', '.join(both)}.")

        messenger = rig.open({"work": rig.queue("work")})
        messenger.dispatch(Probe(1, gate="go"))
        limit(500, 100)
        try:
            worker = rig.start("consume")
            wait_until(lambda: "timed out" in rig.log_of(worker))
        finally:
            limit(1_800_000, 60_000)
        rig.open_gate("go")
        messenger.dispatch(Probe(2))

        wait_until(lambda: {1, 2} <= set(rig.numbers()))
        assert worker.poll() is None

    def test_jittered_delays_share_a_few_lasting_queues(self, rig, server):
        prefix = rig.name("delays")
        messenger = rig.open({"work": rig.queue("work", delay={"exchange_name": prefix})})
        for number in range(200):
            messenger.dispatch(Probe(number), DelayStamp(600_000 + number * 317))

        listing = server.control("list_queues", "--quiet", "name", "durable", "arguments")

        queues = [line for line in listing.splitlines() if line.startswith(prefix)]
        assert len(queues) == 32
        assert all("\ttrue\t" in line and "x-expires" not in line for line in queues)
        assert all("at-least-once" in line for line in queues if ".stranded" not in line)

    def test_a_failure_reaches_a_failure_transport_that_binds_no_such_key(self, rig):
        transports = {"work": rig.exchange({"work": ["#"]}), "failed": rig.exchange({"f": ["x"]})}
        messenger = rig.open(transports, failure_transport="failed")
        messenger.dispatch(Probe(1, failures=9))
        messenger.consume(until_empty=True)

        (parked,) = stored(messenger, "failed")
        assert not [name for name in parked.headers if "death" in name]

    def test_a_refused_message_raises(self, rig):
        full = {"arguments": {"x-max-length": "1", "x-overflow": "reject-publish"}}
        transport = rig.queue("work")
        transport["options"]["queues"] = {rig.name("work"): full}
        messenger = rig.open({"work": transport})
        messenger.dispatch(Probe(1))

        with pytest.raises(TransportError, match="refused"):
            messenger.dispatch(Probe(2))

    def test_a_deleted_queue_is_declared_again(self, rig, channel):
        messenger = rig.open({"work": rig.queue("work")})
        messenger.dispatch(Probe(1))
        worker = rig.start("consume")
        wait_until(rig.numbers)

        channel.queue_delete(rig.name("work"))
        messenger.dispatch(Probe(2))

        wait_until(lambda: 2 in rig.numbers())
        assert worker.poll() is None

    def test_higher_priorities_come_first(self, rig):
        transport = rig.queue("work")
        transport["options"]["queues"] = {rig.name("work"): {"arguments": {"x-max-priority": 9}}}
        messenger = rig.open({"work": transport})
        for priority in (1, 9, 5):
            messenger.dispatch(Probe(priority), PriorityStamp(priority))

        messenger.consume(until_empty=True)

        assert rig.numbers() == [9, 5, 1]

    def test_a_headers_exchange_routes_by_headers(self, rig):
        transport = rig.exchange({"pl": [], "de": []}, "headers")
        for name, queue in transport["options"]["queues"].items():
            queue["binding_arguments"] = {"x-match": "all", "country": name[-2:]}
        messenger = rig.open({"work": transport})

        messenger.dispatch(Probe(1), HeadersStamp({"country": "pl"}))
        messenger.dispatch(Probe(2), HeadersStamp({"country": "de"}), DelayStamp(60))
        messenger.consume(limit=2)

        assert sorted((e["number"], e["queue"][-2:]) for e in rig.entries()) == [
            (1, "pl"),
            (2, "de"),
        ]

    def test_the_longest_delay_is_accepted(self, rig):
        messenger = rig.open({"work": rig.queue("work")})

        messenger.dispatch(Probe(1), DelayStamp(366 * 86_400_000))

        assert messenger.transport("work").count(f"delays.wait.{50 << 29}ms").ready >= 1

    def test_with_auto_setup_off_nothing_is_declared(self, rig, channel):
        delay = {"exchange_name": rig.name("delays")}
        messenger = rig.open({"work": rig.queue("work", auto_setup=False, delay=delay)})

        with pytest.raises(TransportMisconfigured):
            messenger.dispatch(Probe(1), DelayStamp(100))

        for name in (rig.name("work"), rig.name("delays.wait.100ms")):
            with pytest.raises(amqp.NotFound):
                channel.queue_declare(name, passive=True)

    def test_a_retry_keeps_properties_and_reaches_no_carbon_copy(self, rig, channel):
        messenger = rig.open({"work": rig.queue("work"), "other": rig.queue("other")})
        messenger.setup_transports()
        headers = {"type": "probe.sent", "CC": [rig.name("other")], "big": "x" * 120_000}
        body = b'{"number":1,"failures":9}'
        message = amqp.Message(body, application_headers=headers, correlation_id="c", app_id="a")
        channel.exchange_declare(rig.name("in"), "fanout")
        channel.queue_bind(rig.name("work"), rig.name("in"))
        channel.basic_publish(message, rig.name("in"))
        wait_until(lambda: messenger.transport("work").count(rig.name("work")).ready)

        messenger.consume("work", limit=4)

        [parked] = failures(messenger)
        assert parked.delivery.body == body
        assert parked.delivery.headers["X-Amqp-Correlation-Id"] == "c"
        assert len(parked.delivery.headers["big"]) == 120_000
        assert "x-death" not in parked.delivery.headers
        assert messenger.transport("other").count(rig.name("other")).ready == 0

    def test_an_odd_header_or_property_costs_only_itself(self, rig, channel):
        class FromAnotherLanguage(amqp.Message):
            def _serialize_properties(self):
                table = b"\x02atT" + struct.pack(">Q", 1_798_900_000_000)
                table += b"\x05shorts" + struct.pack(">h", -2)
                table += b"\x04typeS" + struct.pack(">I", 10) + b"probe.sent"
                return struct.pack(">HI", 0x2408, len(table)) + table + b"\x02\xff\xfe\x03app"

        messenger = rig.open({"work": rig.queue("work")})
        messenger.setup_transports()
        for body in (b'{"number":1,"failures":1}', b'{"number":2,"failures":9}'):
            channel.basic_publish(FromAnotherLanguage(body), routing_key=rig.name("work"))

        messenger.consume(limit=6)

        assert rig.numbers() == [1]
        [parked] = failures(messenger)
        odd = {"at": 1_798_900_000_000, "short": -2, "X-Amqp-Correlation-Id": b"\xff\xfe"}
        assert parked.delivery.headers.items() >= (odd | {"X-Amqp-App-Id": "app"}).items()

    def test_a_transport_without_an_exchange_sends_only_to_its_own_queues(self, rig):
        transports = {
            name: {"dsn": rig.broker.dsn, "options": {"queues": [rig.name(name)]}}
            for name in ("urgent", "bulk")
        }
        php = {"dsn": rig.broker.dsn, "peer": "symfony"}
        messenger = rig.open(transports | {"php": php})
        messenger.setup_transports()

        messenger.transport("php").send([Packet(b"through Symfony's default exchange", {})])
        messenger.dispatch(Probe(1), RoutingKeyStamp("a.key"))
        messenger.dispatch(Probe(2), RoutingKeyStamp("a.key"), DelayStamp(50))
        messenger.consume("urgent", limit=2)

        assert [entry["key"] for entry in rig.entries()] == ["a.key", "a.key"]
        assert stored(messenger, "bulk") == []

    def test_a_worker_needs_rights_on_its_queue_alone(self, rig, server):
        user, work = rig.name("user"), rig.queue("work", auto_setup=False)
        messenger = rig.open({"work": work})
        messenger.setup_transports()
        messenger.dispatch(Probe(1))
        server.control("add_user", user, "secret")
        server.control("set_permissions", user, "^$", "^$", "work$")

        work["dsn"] = f"amqp://{user}:secret@127.0.0.1:{server.port}"

        restricted = rig.open({"work": work})
        with pytest.raises(TransportError, match="Cannot list"):
            stored(restricted)
        assert restricted.consume(until_empty=True) == 1

    def test_a_delivery_limit_from_a_policy_drops_nothing(self, rig, server):
        server.control("set_policy", rig.name("limit"), rig.name(""), '{"delivery-limit": 2}')
        transport = rig.exchange({"work": ["#"]})
        transport["options"]["queues"][rig.name("work")]["arguments"] = {"x-queue-type": "quorum"}
        messenger = rig.open({"work": transport})
        messenger.dispatch(Probe(0, failures=9))
        messenger.consume(until_empty=True)
        messenger.dispatch_many(map(Probe, range(1, 4)))

        for _ in range(5):
            wait_until(lambda: len(failures(messenger)) == 1, timeout=10)
            receiver = messenger.transport("work").receiver(rig.name("work"))
            receiver.release(take(receiver, 3))
            receiver.close()
        messenger.consume(limit=3)

        assert rig.numbers() == [1, 2, 3]
        transport["options"]["queues"][rig.name("work")]["binding_keys"] = ["new"]
        assert rig.open({"work": transport}).transport("work").prune() == [(rig.name("work"), "#")]

    @pytest.mark.parametrize("arguments", [{}, {"x-queue-type": "quorum"}])
    def test_an_unrouted_queue_with_a_length_limit_drops_no_more(self, rig, channel, arguments):
        capped = arguments | {"x-max-length": 2}
        queue = rig.name("events.unrouted")
        channel.queue_declare(queue, durable=True, auto_delete=False, arguments=capped)
        channel.basic_publish(amqp.Message(b"earlier"), routing_key=queue)
        messenger = rig.open({"out": rig.exchange({})})

        messenger.dispatch_many(map(Probe, range(3)))
        messenger.dispatch_many(map(Probe, range(3)), DelayStamp(50))

        wait_until(lambda: len(failures(messenger, transport="out")) == 7, timeout=20)

    def test_a_quorum_queue_that_others_declared_gets_every_ack(self, rig, channel):
        channel.queue_declare(rig.name("work"), durable=True, auto_delete=False, arguments=QUORUM)
        work = rig.open({"work": rig.queue("work", auto_setup=False)}).transport("work")
        work.send([Packet(b"", {"type": "a"}) for _ in range(600)])
        receiver = work.receiver(rig.name("work"))

        receiver.ack(take(receiver, 300))
        receiver.close()
        with work.browse(rig.name("work")) as listing:
            listed = list(listing.messages)
            listing.remove(listed)

        assert len(listed) == 300
        assert channel.basic_get(rig.name("work")) is None

    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
    def test_an_interrupted_peek_repeats_and_reorders_nothing(self, rig, number):
        transport = rig.queue("work")
        transport["options"]["queues"] = {rig.name("work"): {"arguments": QUORUM}}
        messenger = rig.open({"work": transport})
        messenger.dispatch_many(map(Probe, range(4000)))

        def ready():
            return messenger.transport("work").count(rig.name("work")).ready

        peeking = rig.start("peek", "work", "--max=2")
        wait_until(lambda: ready() < 3000 or peeking.poll() is not None)
        peeking.send_signal(number)
        peeking.wait()
        messenger.consume(until_empty=True)

        assert rig.numbers() == list(range(4000))

    def test_the_unrouted_limit_covers_delayed_messages(self, rig):
        messenger = rig.open({"out": rig.exchange({}, unrouted_limit=5)})
        messenger.dispatch_many(map(Probe, range(50)), DelayStamp(1000))
        count = partial(messenger.transport("out").count, rig.name("events.unrouted"))
        wait_until(lambda: count().ready == 50)

        messenger.dispatch(Probe(50), DelayStamp(3_600_000))

        assert count().ready == 5

    def test_past_the_unrouted_limit_the_oldest_are_dropped_with_a_warning(self, rig, caplog):
        messenger = rig.open({"out": rig.exchange({}, unrouted_limit=150)})

        messenger.dispatch_many(map(Probe, range(300)))

        kept = stored(messenger, "out", rig.name("events.unrouted"))
        assert [json.loads(message.body)["number"] for message in kept] == list(range(150, 300))
        assert "Dropping its 150 oldest" in caplog.text

    def test_a_quorum_queue_drops_nothing_however_often_it_is_released_or_listed(self, rig):
        transport = rig.queue("work")
        arguments = {"x-queue-type": "quorum", "x-delivery-limit": 4}
        transport["options"]["queues"] = {rig.name("work"): {"arguments": arguments}}
        work = rig.open({"work": transport}).transport("work")
        work.send([Packet(b"kept", {})])

        for _ in range(8):
            receiver = work.receiver(rig.name("work"))
            take(receiver, 1)
            receiver.close()
        for _ in range(8):
            wait_until(lambda: work.count(rig.name("work")).ready == 1, timeout=10)
            with work.browse(rig.name("work")) as listing:
                assert [delivery.body for delivery in listing.messages] == [b"kept"]


class TestRabbitMq4(TestRabbitMq):
    broker_name = "rabbitmq4"
