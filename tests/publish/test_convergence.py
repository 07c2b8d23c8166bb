import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from sqlalchemy.exc import DBAPIError

from bridge.testing.rig import wait_until
from tests.support.apps import failures, on_databases
from tests.support.servers import Redis

IDS = 60


def random_change(chance, serial):
    """SQL for one transaction. Skus stay unique, but pass from one product to another."""
    one, other = chance.sample(range(IDS), 2)
    insert = f"INSERT INTO product VALUES ({one}, 's{serial}', {serial})"
    return chance.choice(
        [
            [insert],
            [insert],
            [f"UPDATE product SET price = {serial} WHERE id BETWEEN {one} AND {one + 9}"],
            [f"DELETE FROM product WHERE id BETWEEN {one} AND {one + 2}"],
            [f"DELETE FROM product WHERE id = {one}", insert],
            [f"UPDATE product SET id = {other} WHERE id = {one}"],
            [
                f"UPDATE product SET id = -1 - id WHERE id IN ({one}, {other})",
                f"UPDATE product SET id = {one + other} + 1 + id WHERE id < 0",
            ],
        ]
    )


@on_databases
@pytest.mark.timeout(400)
def test_the_target_ends_equal_to_the_source_whatever_happens(catalogue, rig, own_server):
    redis = own_server(Redis())
    catalogue.target = redis.dsn
    queues = {
        name: {"dsn": "doctrine://default", "options": {"queue_name": name, "lease": 2}}
        for name in ("publish.sync", "publish.events")
    }
    messenger = catalogue.write(product={"mappings": ["sku"]}, transports=queues)
    workers = [rig.start("consume", "--all") for _ in range(3)]
    is_over = False

    def write(seed):
        chance, serial = random.Random(seed), seed
        while not is_over:
            serial += 3
            with suppress(DBAPIError):  # A duplicate id or a deadlock, which changes nothing.
                catalogue.sql(*random_change(chance, serial))
            time.sleep(chance.random() / 30)

    def versions():
        return catalogue.sql("SELECT coalesce(sum(version), 0) FROM messenger_mirror")[0][0]

    with ThreadPoolExecutor(3) as threads:
        writers = [threads.submit(write, seed) for seed in range(3)]
        try:
            for turn in range(7):
                wait_until(lambda goal=versions() + 200: versions() >= goal)  # noqa: B008
                if turn == 4:
                    redis.connect().flushall()
                workers[turn % 3].kill()
                workers[turn % 3] = rig.start("consume", "--all")
        finally:
            is_over = True
    assert [writer.result() for writer in writers] == [None] * 3

    expected = {}
    for number, sku, price in catalogue.sql("SELECT id, sku, price FROM product"):
        expected[str(number)] = {"id": number, "sku": sku, "price": price}
        expected[f"sku:{sku}"] = {"id": number}

    def in_redis():
        client = redis.connect()
        keys = client.keys("kv:*")
        values = [json.loads(value or "null") for value in client.mget(keys or [""])]
        return dict(zip((key.decode().split(":", 2)[2] for key in keys), values, strict=False))

    wait_until(lambda: not catalogue.sql("SELECT 1 FROM messenger_messages"), timeout=120)
    assert len(expected) > 20
    assert in_redis() == expected
    assert (failures(messenger), rig.run("sync:audit").returncode) == ([], 0)
