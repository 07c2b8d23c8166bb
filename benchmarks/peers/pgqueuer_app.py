import sys
import time

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from benchmarks.workload import COUNT, DSN, QUEUE, adapter, chunks, orders, stopwatch


async def main():
    queries = Queries(AsyncpgDriver(await asyncpg.connect(DSN)))
    await (consume if "consume" in sys.argv else fill)(queries)


async def consume(queries):
    manager = QueueManager(queries)

    @manager.entrypoint(QUEUE)
    async def handle(job: Job):
        stopwatch.note(adapter.validate_json(job.payload))

    await manager.run(batch_size=200)


async def fill(queries):
    if await queries.has_table("pgqueuer"):
        await queries.uninstall()
    await queries.install()
    started = time.perf_counter()
    for chunk in chunks(map(adapter.dump_json, orders(COUNT))):
        await queries.enqueue([QUEUE] * len(chunk), chunk, [0] * len(chunk))
    print(time.perf_counter() - started)


uvloop.run(main())
