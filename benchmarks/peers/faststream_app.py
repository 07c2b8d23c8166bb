import asyncio
import sys
import time

from faststream.rabbit import Channel, RabbitBroker, RabbitQueue
from faststream.redis import RedisBroker

from benchmarks.run import require
from benchmarks.workload import COUNT, DSN, QUEUE, OrderPlaced, chunks, orders, stopwatch


async def consume():
    broker = RabbitBroker(DSN, logger=None, default_channel=Channel(prefetch_count=1000))

    @broker.subscriber(RabbitQueue(QUEUE, durable=True))
    async def handle(order: OrderPlaced):
        stopwatch.note(order)

    await broker.start()
    await asyncio.Event().wait()


async def gather(messages):
    async with RabbitBroker(DSN, logger=None) as broker:
        queue = await broker.declare_queue(RabbitQueue(QUEUE, durable=True))
        started = time.perf_counter()
        for chunk in messages:
            await asyncio.gather(*(broker.publish(order, QUEUE, persist=True) for order in chunk))
        print(time.perf_counter() - started)
        require((await queue.declare()).message_count, COUNT, "messages")


async def pipeline(messages):
    async with RedisBroker(DSN, logger=None) as broker:
        client, started = await broker.connect(), time.perf_counter()
        for chunk in messages:
            async with client.pipeline(transaction=False) as pipe:
                for order in chunk:
                    await broker.publish(order, stream=QUEUE, pipeline=pipe)
                await pipe.execute()
        print(time.perf_counter() - started)
        require(await client.xlen(QUEUE), COUNT, "messages")


send = gather if DSN.startswith("amqp") else pipeline
asyncio.run(consume() if "consume" in sys.argv else send(chunks(orders(COUNT))))
