import asyncio
import contextvars
import random
import threading
import time
from dataclasses import dataclass

import pytest

from bridge import HandlerFailed, MessageBus, NamedMessage, TransportError, handler
from bridge.stamps import DispatchAfterCurrentBusStamp, RoutingKeyStamp
from bridge.testing.rig import wait_until
from tests.support.apps import Ping, Pong, failures, local, on, queued, running, stored


@dataclass(frozen=True)
class Step(NamedMessage):
    message_name = "test.step"
    account: int
    number: int

    @property
    def ordering_key(self):
        return self.account


async def doubles(message: Ping):
    await asyncio.sleep(0)
    return message.number * 2


def test_an_async_handler_answers_sync_and_async_callers():
    messenger = local(doubles)

    async def from_a_loop():
        return await messenger.bus().query_async(Ping(2)), messenger.query(Ping(3))

    assert messenger.query(Ping(1)) == 2
    assert asyncio.run(from_a_loop()) == (4, 6)


def test_many_messages_can_be_sent_from_a_loop():
    messenger = queued()

    assert asyncio.run(messenger.bus().dispatch_many_async(map(Ping, range(600)))) == 600
    assert len(stored(messenger)) == 600


def test_a_decorator_cannot_hide_that_a_handler_is_async():
    def disguised(message: Ping):
        return doubles(message)

    assert local(disguised).query(Ping(4)) == 8


def test_middleware_and_async_handlers_share_the_callers_loop_and_context():
    tenant = contextvars.ContextVar("tenant")
    seen = []

    def set_tenant(envelope, call_next):
        tenant.set(f"{tenant.get()}/inner")
        return call_next(envelope)

    async def on_ping(message: Ping, bus: MessageBus):
        await bus.dispatch_async(Pong(), DispatchAfterCurrentBusStamp())
        seen.append((tenant.get(), asyncio.get_running_loop()))

    def on_pong(message: Pong):
        seen.append(message)

    async def main():
        tenant.set("outer")
        await local(on_ping, on_pong, buses={"b": {"middleware": [set_tenant]}}).dispatch_async(
            Ping()
        )
        return asyncio.get_running_loop()

    loop = asyncio.run(main())

    assert seen == [("outer/inner", loop), Pong()]


def test_dispatch_async_leaves_the_loop_free_and_shares_confirmations(monkeypatch):
    loop_ran, sends = threading.Event(), []

    def blocks(message: Pong):
        assert loop_ran.wait(30)

    messenger = queued(blocks, routing={Ping: "work"})

    def send(packets):
        assert loop_ran.wait(30)
        sends.append(len(packets))
        return []

    async def last():
        loop_ran.set()

    async def main():
        await asyncio.gather(
            *map(messenger.dispatch_async, [Pong(), *map(Ping, range(200))]), last()
        )

    monkeypatch.setattr(messenger.transport("work"), "send", send)
    asyncio.run(main())

    assert (sum(sends), len(sends) <= 2) == (200, True)


@on("sqlite", "rabbitmq")
def test_a_shared_confirmation_fails_only_the_message_at_fault(rig):
    messenger = rig.enter_context(queued(transport=rig.exchange({"work": ["good"]})))

    async def main():
        keys = [RoutingKeyStamp("bad" if n == 5 else "good") for n in range(10)]
        sends = [messenger.dispatch_async(Ping(), key) for key in keys]
        return await asyncio.gather(*sends, return_exceptions=True)

    outcomes = asyncio.run(main())

    assert [isinstance(it, TransportError) for it in outcomes] == [n == 5 for n in range(10)]
    assert len(stored(messenger)) == 9


@on("sqlite", "rabbitmq", "redis")
def test_five_hundred_async_handlers_run_at_once(rig):
    all_started = asyncio.Barrier(500)

    @handler(timeout=60)
    async def waits_for_all(message: Ping):
        await all_started.wait()

    messenger = rig.enter_context(queued(waits_for_all, transport=rig.queue("work")))
    messenger.dispatch_many(map(Ping, range(500)))

    assert messenger.consume(concurrency=500, limit=500) == 500


@pytest.mark.parametrize("beside", [[], [doubles]], ids=["threads", "beside-async"])
def test_sync_handlers_run_as_many_at_once_as_asked(beside):
    four, active, peak = threading.Barrier(4, timeout=30), [], []

    def meets(message: Pong):
        active.append(message)
        peak.append(len(active))
        four.wait()
        active.remove(message)

    messenger = queued(meets, *beside)
    messenger.dispatch_many(map(Pong, range(40)))

    assert messenger.consume(concurrency=4, until_empty=True) == 40
    assert max(peak) == 4


@pytest.mark.parametrize("kind", ["sync", "async", "batch"])
def test_messages_with_one_key_run_in_order(kind):
    seen = {account: [] for account in range(5)}

    def plain(message: Step):
        time.sleep(random.random() / 500)
        seen[message.account].append(message.number)

    async def coroutine(message: Step):
        await asyncio.sleep(random.random() / 500)
        seen[message.account].append(message.number)

    @handler(batch_size=3)
    def batch(messages: list[Step]):
        for message in messages:
            plain(message)

    messenger = queued({"sync": plain, "async": coroutine, "batch": batch}[kind])
    messenger.dispatch_many(Step(number // 7 % 5, number) for number in range(300))

    assert messenger.consume(concurrency=8, limit=300) == 300
    assert all(numbers == sorted(numbers) for numbers in seen.values())


def test_a_stop_gives_back_what_waits_behind_its_key():
    go, started = threading.Event(), []

    def waits(message: Step):
        started.append(message.number)
        assert go.wait(30)

    messenger = queued(waits)
    messenger.dispatch_many([Step(1, 0), Step(1, 1), Step(1, 2), Step(2, 3)])

    with running(messenger, concurrency=4) as worker:
        wait_until(lambda: sorted(started) == [0, 3])
        worker.stop()
        wait_until(lambda: [it.state for it in stored(messenger)].count("ready") == 2)
        go.set()

    assert len(stored(messenger)) == 2


def test_an_async_handler_past_its_limit_is_cancelled_and_retried():
    cancelled = []

    async def hangs(message: Ping):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(message)

    messenger = queued(hangs)
    messenger.dispatch(Ping())
    messenger.consume(until_empty=True, handler_timeout=0.05)

    assert len(cancelled) == 4
    assert "cancelled after 0.05 s" in failures(messenger)[0].error
    with pytest.raises(HandlerFailed, match="cancelled"):
        local(handler(timeout=0.05)(hangs)).dispatch(Ping())


def test_a_cancellation_inside_a_handler_fails_only_its_message():
    async def cancelled(message: Ping):
        raise asyncio.CancelledError

    messenger = queued(cancelled)
    messenger.dispatch(Ping())
    messenger.consume(until_empty=True)

    assert len(failures(messenger)) == 1


@on("rabbitmq")
def test_order_by_key_holds_across_clean_restarts(rig):
    seen = {account: [] for account in range(6)}

    def step(message: Step):
        time.sleep(0.004)
        seen[message.account].append(message.number)

    messenger = rig.enter_context(queued(step, transport=rig.queue("work")))
    chance = random.Random(1)
    messenger.dispatch_many(Step(chance.randrange(6), number) for number in range(900))

    while messenger.consume(concurrency=2, time_limit=0.4, until_empty=True):
        pass

    assert sum(map(len, seen.values())) == 900
    assert all(numbers == sorted(numbers) for numbers in seen.values())
