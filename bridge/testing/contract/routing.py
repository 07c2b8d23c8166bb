"""Exchanges route as RabbitMQ's do."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bridge.errors import TransportError
from bridge.headers import ROUTING_KEY
from bridge.messenger import Messenger
from bridge.stamps import DelayStamp, RoutingKeyStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import Rig, wait_until
from bridge.transports.base import Packet
from bridge.worker.failures import Selection


def _keys(*words: str) -> st.SearchStrategy[str]:
    return st.lists(st.sampled_from(words), max_size=4).map(".".join)


def topic_matches(pattern: list[str], key: list[str]) -> bool:
    """The rule as AMQP states it. RabbitMQ passes this contract too, which ties all to it."""
    if not pattern:
        return not key
    if pattern[0] == "#":
        return any(topic_matches(pattern[1:], key[skip:]) for skip in range(len(key) + 1))
    return bool(key) and pattern[0] in ("*", key[0]) and topic_matches(pattern[1:], key[1:])


def _words(key: str) -> list[str]:
    return key.split(".") if key else []


def _handled(rig: Rig) -> list[tuple[int, str]]:
    return sorted((e["number"], e["queue"].rpartition("-")[2]) for e in rig.entries())


def _unrouted(rig: Rig, messenger: Messenger) -> int:
    return messenger.transport("out").count(rig.name("events.unrouted")).ready


class RoutingContract:
    def test_wildcards_follow_the_rules_of_amqp(self, rig: Rig) -> None:
        @settings(
            max_examples=12,
            deadline=None,
            derandomize=True,
            suppress_health_check=list(HealthCheck),
        )
        @given(
            st.lists(_keys("a", "B", "*", "#", "", "a*"), min_size=4, max_size=4),
            st.sets(_keys("a", "b", "B", "", "*"), min_size=25, max_size=25),
        )
        def check(patterns: list[str], keys: set[str]) -> None:
            with Rig(rig.broker, rig.folder) as run:
                bindings = {f"q{index}": [pattern] for index, pattern in enumerate(patterns)}
                transport = run.open({"all": run.exchange(bindings)}).transport("all")
                packets = [Packet(key.encode(), {ROUTING_KEY: key}) for key in sorted(keys)]

                unrouted = {packet.body.decode() for packet in transport.send(packets)}

                reached: set[str] = set()
                for queue, [pattern] in bindings.items():
                    with transport.browse(run.name(queue)) as listing:
                        routed = [delivery.body.decode() for delivery in listing.messages]
                    expected = [k for k in keys if topic_matches(_words(pattern), _words(k))]
                    assert sorted(routed) == sorted(expected), pattern
                    reached.update(routed)
                assert unrouted == keys - reached

        check()

    def test_each_matching_queue_gets_one_copy(self, rig: Rig) -> None:
        bindings = {"a": ["probe.*", "#.sent"], "b": ["#"], "c": ["other.#"]}
        messenger = rig.open({"out": rig.exchange({}), "in": rig.exchange(bindings)})
        messenger.setup_transports()

        messenger.dispatch(Probe(1))
        messenger.dispatch(Probe(2), DelayStamp(100))
        messenger.consume("in", limit=4)
        messenger.consume("in", until_empty=True)

        assert _handled(rig) == [(1, "a"), (1, "b"), (2, "a"), (2, "b")]
        assert _unrouted(rig, messenger) == 0

    @pytest.mark.parametrize(("kind", "expected"), [("direct", ["a"]), ("fanout", ["a", "b"])])
    def test_other_kinds_of_exchange(self, rig: Rig, kind: str, expected: list[str]) -> None:
        messenger = rig.open({"all": rig.exchange({"a": ["x.y"], "b": ["x.*"]}, kind)})

        messenger.dispatch(Probe(1), RoutingKeyStamp("x.y"))
        messenger.consume(until_empty=True)

        assert _handled(rig) == [(1, queue) for queue in expected]

    def test_a_transport_with_queues_raises_for_an_unbound_key(self, rig: Rig) -> None:
        messenger = rig.open({"out": rig.exchange({"in": ["other"]})})

        with pytest.raises(TransportError, match=r"No queue binds 'probe\.sent'"):
            messenger.dispatch(Probe(1))

    def test_a_retry_goes_only_to_the_queue_that_failed(self, rig: Rig) -> None:
        messenger = rig.open({"all": rig.exchange({"a": ["#"], "b": ["#"]})})

        messenger.dispatch(Probe(1, failures=2, fails_in="-b"))
        messenger.consume(until_empty=True)

        assert _handled(rig) == [(1, "a"), (1, "b")]
        assert sorted(e["queue"][-1] for e in rig.entries("started")) == ["a", "b", "b", "b"]
        assert {entry["key"] for entry in rig.entries("started")} == {"probe.sent"}


class SharedRoutingContract:
    def test_a_queue_bound_later_gets_the_next_message(self, rig: Rig) -> None:
        messenger = rig.open({"out": rig.exchange({}), "early": rig.exchange({"early": ["#"]})})
        messenger.setup_transports()
        messenger.dispatch(Probe(1))

        late = rig.open({"late": rig.exchange({"late": ["probe.sent"]})})
        late.setup_transports()
        messenger.dispatch(Probe(2))
        late.consume(until_empty=True)

        assert _handled(rig) == [(2, "late")]

    @pytest.mark.parametrize("delay", [0, 100])
    def test_what_no_queue_binds_is_kept_for_replay(self, rig: Rig, delay: int) -> None:
        messenger = rig.open({"out": rig.exchange({})})
        messenger.dispatch(Probe(1), DelayStamp(delay))
        wait_until(lambda: _unrouted(rig, messenger) == 1)
        [(_, problem)] = messenger.failures.retry(Selection(transport="out"))
        assert problem == "still no queue binds its routing key"

        consumer = rig.open({"in": rig.exchange({"in": ["probe.*"]})})
        consumer.setup_transports()
        wait_until(lambda: _unrouted(rig, messenger) == 1)
        [(_, problem)] = messenger.failures.retry(Selection(transport="out"))
        consumer.consume(limit=1)

        assert problem is None
        assert [entry["key"] for entry in rig.entries()] == ["probe.sent"]
        assert _unrouted(rig, messenger) == 0

    def test_prune_removes_only_our_own_stale_bindings(self, rig: Rig) -> None:
        before = rig.open({"in": rig.exchange({"in": ["old", "kept"], "foreign": ["old"]})})
        before.setup_transports()
        before.close()
        after = rig.open({"in": rig.exchange({"in": ["kept"]})})
        after.setup_transports()

        assert after.transport("in").prune() == [(rig.name("in"), "old")]
        assert after.transport("in").prune() == []
        after.dispatch(Probe(1), RoutingKeyStamp("old"))
        after.dispatch(Probe(2), RoutingKeyStamp("kept"))
        before.consume(until_empty=True)

        assert _handled(rig) == [(1, "foreign"), (2, "in")]

    def test_with_auto_setup_off_only_setup_declares(self, rig: Rig) -> None:
        messenger = rig.open({"work": rig.exchange({"work": ["#"]}, auto_setup=False)})
        with pytest.raises(TransportError):
            messenger.dispatch(Probe(0))

        messenger.setup_transports()
        messenger.dispatch(Probe(1, failures=1), DelayStamp(100))
        messenger.dispatch(Probe(2, failures=9))
        messenger.consume(limit=6)

        assert rig.numbers() == [1]
        assert messenger.transport("work").count(rig.name("work.error")).ready == 1
