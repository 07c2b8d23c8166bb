import asyncio
import time

from taskiq_redis import RedisStreamBroker

from benchmarks.workload import COUNT, DSN, QUEUE, OrderPlaced, orders, stopwatch

broker = RedisStreamBroker(DSN, queue_name=QUEUE, xread_count=200)


@broker.task("handle")
async def handle(order: OrderPlaced):
    stopwatch.note(order)


async def fill():
    await broker.startup()
    started = time.perf_counter()
    for order in orders(COUNT):
        await handle.kiq(order)
    print(time.perf_counter() - started)
    await broker.shutdown()


if __name__ == "__main__":
    asyncio.run(fill())
