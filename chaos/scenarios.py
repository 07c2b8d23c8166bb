"""Each scenario starts its servers, and returns how to reach them and what can go wrong."""

import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from bridge.testing.rig import wait_until
from chaos.proxy import Proxy
from chaos.stage import PATIENCE
from tests.support import servers

# A queue that was still starting misses a delayed message. RabbitMQ hands it on again after three
# minutes, and looks for such messages as seldom.
_RABBITMQS_RETRY_SECONDS = 400


class Setting(NamedTuple):
    dsn: str
    faults: list
    queue_options: dict = {}  # noqa: RUF012
    #: Faults that can happen only once in a run.
    last_faults: tuple = ()
    #: Kills the broker and starts it again. Without one, the first send is met by killing the rest.
    kill_the_broker: Callable | None = None
    #: This long without progress ends the search for what is missing.
    quiet_seconds: float = 60


def _outlast_patience():
    time.sleep(2 * PATIENCE + 1)


def behind_a_proxy(stage, server, *more_faults):
    stage.enter_context(server)
    proxy = stage.enter_context(Proxy(server.port))

    def kill_the_broker():
        server.kill()
        server.start()

    def stall_connections():
        with proxy.stalled():
            _outlast_patience()

    def cut_connections():
        proxy.cut()

    faults = [kill_the_broker, stall_connections, cut_connections, *more_faults]
    dsn = server.dsn.replace(str(server.port), str(proxy.port))
    return Setting(dsn, faults, kill_the_broker=kill_the_broker)


def rabbitmq(stage, kind):
    server = kind()

    def raise_a_memory_alarm():
        server.control("set_vm_memory_high_watermark", "0.000001")
        _outlast_patience()
        server.control("set_vm_memory_high_watermark", "0.6")

    setting = behind_a_proxy(stage, server, raise_a_memory_alarm)
    return setting._replace(quiet_seconds=_RABBITMQS_RETRY_SECONDS)


def rabbitmq_cluster(stage):
    first = stage.enter_context(servers.RabbitMq4("node0"))
    nodes = [first, *(stage.enter_context(servers.RabbitMq4(f"node{n}", first)) for n in (1, 2))]

    def kill_the_leader():
        listing = first.control("list_queues", "--quiet", "name", "leader")
        name = next(line for line in listing.splitlines() if line.startswith("numbers\t"))
        leader = next(node for node in nodes if node.name in name)
        leader.kill()
        _outlast_patience()
        leader.start()

    def kill_the_first_node():
        first.kill()
        first.start()

    hosts = ",".join(f"127.0.0.1:{node.port}" for node in nodes)
    quorum = {"arguments": {"x-queue-type": "quorum"}}
    dsn = f"amqp://guest:guest@{hosts}"
    return Setting(
        dsn,
        [kill_the_leader],
        quorum,
        kill_the_broker=kill_the_first_node,
        quiet_seconds=_RABBITMQS_RETRY_SECONDS,
    )


def redis_sentinel(stage):
    primary = stage.enter_context(servers.Redis("--repl-diskless-sync-delay", 0))
    stage.enter_context(servers.Redis("--replicaof", "127.0.0.1", primary.port))
    wait_until(lambda: primary.connect().info().get("slave0", {}).get("state") == "online")
    sentinel = stage.enter_context(servers.Sentinel(primary))
    wait_until(lambda: sentinel.connect().sentinel_slaves("main"))

    def kill_the_primary():
        primary.kill()

    dsn = f"{sentinel.dsn}?sentinel_master=main"
    return Setting(dsn, [], last_faults=(kill_the_primary,))


def on_a_small_disk(stage, dsn):
    (disk := stage.folder / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "chaos", disk]).returncode:
        raise servers.NotInstalled("a full disk takes a tmpfs of its own, so run this as root")
    stage.callback(subprocess.run, ["umount", "--lazy", disk], check=True)

    def fill_the_disk():
        until = time.monotonic() + 2 * PATIENCE
        with (disk / "ballast").open("wb", buffering=0) as ballast:
            while time.monotonic() < until:  # Workers free some room as they go.
                with suppress(OSError):
                    ballast.write(bytes(max(min(shutil.disk_usage(disk).free, 2**24), 1)))
                time.sleep(0.002)
        (disk / "ballast").unlink()

    return Setting(dsn.format(disk), [fill_the_disk])


def embedded(stage, dsn):
    return Setting(dsn.format(stage.folder), [])


SCENARIOS = {
    "sqlite": partial(embedded, dsn="sqlite:///{}/broker.db"),
    "sqlite-full-disk": partial(on_a_small_disk, dsn="sqlite:///{}/broker.db"),
    "filesystem": partial(embedded, dsn="filesystem://{}/queues"),
    "filesystem-full-disk": partial(on_a_small_disk, dsn="filesystem://{}/queues"),
    "redis": lambda stage: behind_a_proxy(stage, servers.Redis("--appendfsync", "always")),
    "redis-sentinel": redis_sentinel,
    "postgresql": lambda stage: behind_a_proxy(stage, servers.Postgres()),
    "mysql": lambda stage: behind_a_proxy(stage, servers.MariaDb()),
    "mongodb": lambda stage: behind_a_proxy(stage, servers.MongoDb()),
    "beanstalkd": lambda stage: behind_a_proxy(stage, servers.Beanstalkd()),
    "rabbitmq": partial(rabbitmq, kind=servers.RabbitMq),
    "rabbitmq4": partial(rabbitmq, kind=servers.RabbitMq4),
    "rabbitmq-cluster": rabbitmq_cluster,
}
