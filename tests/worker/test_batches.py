import asyncio
import time

import pytest

from bridge import Envelope, UnrecoverableError, handler
from bridge.testing.rig import wait_until
from bridge.worker.events import MessageReceived
from tests.support.apps import Ping, Pong, failures, on, queued, running, stored


def collecting(batches, bad=(), **options):
    @handler(**options)
    def collect(messages: list[Ping]):
        numbers = [message.number for message in messages]
        if set(numbers) & set(bad):
            raise ValueError
        batches.append(numbers)

    return collect


@on("in-memory", "sqlite", "rabbitmq", "redis")
def test_batches_fill_to_their_size_even_past_the_usual_prefetch(rig):
    batches = []
    collect = collecting(batches, batch_size=1500, batch_timeout=3600)
    messenger = rig.enter_context(queued(collect, transport=rig.queue("work")))
    messenger.dispatch_many(map(Ping, range(3200)))

    assert messenger.consume(until_empty=True) == 3200
    assert list(map(len, batches)) == [1500, 1500, 200]
    assert [number for batch in batches for number in batch] == list(range(3200))


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_partial_batch_runs_at_its_age(is_busy):
    batches = []

    def keep_busy(message: Pong):
        messenger.dispatch(message)

    messenger = queued(collecting(batches, batch_size=99, batch_timeout=0.2), keep_busy)
    messenger.dispatch_many([Ping(1), Ping(2), *[Pong()] * is_busy])
    with running(messenger):
        wait_until(lambda: [number for batch in batches for number in batch] == [1, 2])


def test_a_partial_batch_stays_claimed_until_it_runs_at_stop():
    batches = []
    messenger = queued(collecting(batches, batch_size=99, batch_timeout=3600))
    received = []
    messenger.listen(lambda event: received.append(isinstance(event, MessageReceived)))
    messenger.dispatch_many([Ping(1), Ping(2)])

    with running(messenger):
        wait_until(lambda: sum(received) == 2)
        assert (batches, [it.state for it in stored(messenger)]) == ([], ["in progress"] * 2)

    assert (batches, stored(messenger)) == ([[1, 2]], [])


def test_only_the_messages_at_fault_are_retried():
    batches = []
    messenger = queued(collecting(batches, bad=(3, 17), batch_size=20))
    messenger.dispatch_many(map(Ping, range(20)))

    assert messenger.consume(until_empty=True) == 18
    assert sorted(n for batch in batches for n in batch) == sorted(set(range(20)) - {3, 17})
    parked = [message.as_dict({}) for message in failures(messenger)]
    assert sorted((it["body"], it["attempts"]) for it in parked) == [
        ('{"number":17}', 4),
        ('{"number":3}', 4),
    ]


def test_a_batch_crosses_the_middleware_once_beside_plain_handlers():
    batches, plain, crossings = [], [], []

    def fails_for_two(message: Ping):
        plain.append(message.number)
        if message.number == 2:
            raise ValueError

    def count(envelope, call_next):
        crossings.append(envelope.message.message_name)
        return call_next(envelope)

    collect = collecting(batches, batch_size=3)
    messenger = queued(collect, fails_for_two, buses={"b": {"middleware": [count]}})
    messenger.dispatch_many(map(Ping, (1, 2, 3)))
    messenger.consume(until_empty=True)

    assert batches == [[1, 2, 3]]
    assert sorted(plain) == [1, 2, 2, 2, 2, 3]
    assert crossings.count("messenger.batch") == 1


def test_an_async_batch_handler_sees_its_members_envelopes():
    sizes = []

    @handler(batch_size=4)
    async def collect(messages: list[Ping], envelope: Envelope):
        await asyncio.sleep(0)
        if Ping(0) in messages:
            raise UnrecoverableError
        sizes.append(len(envelope.message.members))

    messenger = queued(collect)
    messenger.dispatch_many(map(Ping, range(8)))

    assert messenger.consume(until_empty=True) == 7
    assert (sizes, len(failures(messenger))) == ([1, 2, 4], 1)


def test_a_filling_batch_does_not_block_its_queue_after_a_slow_message():
    plain = []

    def slow_at_first(message: Pong):
        if not plain:
            wait_until(lambda: "ready" in [it.state for it in stored(messenger)])
            time.sleep(0.7)
        plain.append(message)

    messenger = queued(collecting([], batch_size=100, batch_timeout=3600), slow_at_first)
    messenger.dispatch_many([Ping(), Ping(), *[Pong()] * 300])

    with running(messenger):
        wait_until(lambda: len(plain) == 300)
