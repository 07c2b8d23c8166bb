"""Messages in both directions with real Symfony Messenger, which deletes what it cannot decode."""

import json
import subprocess
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import pytest

from bridge import Envelope, NamedMessage
from bridge.stamps import DelayStamp, RoutingKeyStamp
from bridge.testing.rig import take, wait_until
from bridge.worker.failures import Selection
from bridge.worker.retry import retries_of
from tests.support.apps import failures, local, on, stored
from tests.support.servers import INSTALL_SCRIPT

SCRIPT = Path(__file__).parent.parent / "support/symfony.php"
FIELDS = [7, "Zoë/日本 😀", "2027-01-02T03:04:05+01:00"]
DATABASES = ("sqlite", "postgresql", "mysql")
everywhere = on("rabbitmq", "redis", "beanstalkd", *DATABASES)


@dataclass(frozen=True)
class ParcelShipped(NamedMessage):
    message_name = "post.parcel.shipped"
    php_class = r"App\Message\ParcelShipped"

    parcel_id: int
    recipient_name: str
    shipped_at: datetime


PARCEL = ParcelShipped(*FIELDS[:2], datetime.fromisoformat(FIELDS[2]))


class Symfony:
    """Both sides get the very same DSN and options."""

    def __init__(self, rig):
        self.rig = rig
        self.work, self.failed = self.transport("work"), self.transport("failed")
        self.calls = []

    def transport(self, short):
        name, dsn = self.rig.name(short), self.rig.broker.dsn
        options = {
            "amqp": {"exchange": {"name": name}, "queues": {name: {}}},
            "redis": {"stream": name, "delete_after_ack": True},
            "beanstalkd": {"tube_name": name},
        }
        table = {"table_name": self.rig.name("messages").replace("-", "_"), "queue_name": short}
        if dsn.startswith("postgresql"):
            table["check_delayed_interval"] = 200
        return {"dsn": dsn, "options": options.get(dsn.partition(":")[0], table)}

    def php(self, action, transport=None, **job):
        job |= {"action": action, "transport": transport or self.work, "id": 7}
        finished = subprocess.run(["php", SCRIPT, json.dumps(job)], capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        self.php_errors = finished.stderr
        return json.loads(finished.stdout or "null")

    def python(self, raises=False, retries=0, peer="symfony"):
        def handle(message: ParcelShipped, envelope: Envelope):
            self.calls.append((message, retries_of(envelope), time.time(), envelope))
            if raises:
                raise RuntimeError("Python failed ż \ud800")

        work = self.work | {"peer": peer, "retry_strategy": {"max_retries": retries}}
        messenger = local(
            handle,
            transports={"work": work, "failed": self.failed},
            routing={"*": "work"},
            failure_transport="failed",
        )
        return self.rig.enter_context(messenger)


@pytest.fixture
def symfony(rig):
    if not Path("/usr/share/php/Symfony/Component/Messenger").exists():
        pytest.skip(f"Symfony Messenger is not installed: run {INSTALL_SCRIPT}")
    return Symfony(rig)


@everywhere
def test_python_handles_what_php_sent_to_a_queue_that_php_made(symfony):
    symfony.php("send")
    sent_at = time.time()
    symfony.php("send", delay=2000)

    symfony.python().consume(limit=2)

    assert [call[:2] for call in symfony.calls] == [(PARCEL, 0), (PARCEL, 0)]
    # PHP itself cuts the due time to a whole second.
    assert symfony.calls[1][2] >= sent_at + 1
    assert symfony.php("work", seconds=1) is None


@everywhere
@pytest.mark.parametrize("made_by", ["python", "php"])
def test_php_handles_what_python_sent(symfony, made_by):
    if made_by == "php":
        symfony.php("send")
        symfony.php("work")
    messenger = symfony.python()
    messenger.dispatch(PARCEL)
    assert symfony.php("work")["fields"] == FIELDS

    sent_at = time.time()
    messenger.dispatch(PARCEL, DelayStamp(1200))
    delayed = symfony.php("work")

    assert (delayed["fields"], delayed["time"] >= sent_at + 1.2) == (FIELDS, True)
    assert messenger.consume(until_empty=True) == 0


@everywhere
def test_each_side_handles_the_others_retries(symfony):
    symfony.php("send")
    symfony.python(raises=True, retries=5).consume(limit=1)

    in_php = symfony.php("work", handler="throws", retries=5)
    symfony.python().consume(limit=1)

    assert (in_php["fields"], in_php["retries"]) == (FIELDS, 1)
    assert in_php["error"].startswith("Python failed ż")
    assert [call[:2] for call in symfony.calls] == [(PARCEL, 0), (PARCEL, 2)]


@everywhere
def test_php_reads_what_python_parked(symfony):
    symfony.php("send")
    symfony.python(raises=True).consume(limit=1)

    parked = symfony.php("work", symfony.failed)

    assert (parked["fields"], parked["origin"], parked["retries"]) == (FIELDS, "work", 0)
    assert parked["error"].startswith("Python failed ż")


@everywhere
def test_python_lists_and_replays_what_php_parked(symfony):
    messenger = symfony.python()
    messenger.dispatch(PARCEL)
    symfony.php("work", handler="throws", failures=symfony.failed)

    [parked] = wait_until(lambda: failures(messenger))
    wait_until(lambda: list(messenger.failures.retry(Selection(ids=[parked.id]))))

    assert parked.error == "RuntimeException: PHP failed ż"
    assert parked.as_dict(messenger.catalog.classes)["name"] == "post.parcel.shipped"
    assert symfony.php("work")["fields"] == FIELDS
    assert failures(messenger) == []


@on("redis", *DATABASES)
def test_each_side_respects_the_others_claims(symfony):
    symfony.work["options"] |= {"claim_interval": 10} if "stream" in symfony.work["options"] else {}
    messenger = symfony.python()
    messenger.dispatch(PARCEL)
    receiver = messenger.transport("work").receiver(messenger.source("work").queues[0])
    held = take(receiver, 1)

    assert symfony.php("work", seconds=1) is None
    receiver.release(held)
    assert symfony.php("work", handler="dies")["fields"] == FIELDS

    receiver.ack(held)
    assert messenger.consume(until_empty=True) == 0
    assert messenger.transport("work").count(messenger.source("work").queues[0]).in_progress == 1
    symfony.work["options"] |= {"redeliver_timeout": 1}
    assert symfony.python().consume(limit=1) == 1


@on(*DATABASES)
def test_php_takes_over_when_a_python_lease_ends(symfony):
    php_side = dict(symfony.work)
    symfony.work = symfony.work | {"options": symfony.work["options"] | {"lease": 1}}
    messenger = symfony.python()
    messenger.dispatch(PARCEL)
    take(messenger.transport("work").receiver("work"), 1)

    assert symfony.php("work", php_side)["fields"] == FIELDS


@on("rabbitmq", "rabbitmq4")
def test_both_sides_declare_and_use_one_topic_exchange(symfony, rig):
    queues = {rig.name("work"): {"binding_keys": ["post.#"]}}
    symfony.work["options"] = {
        "exchange": {"name": rig.name("x"), "type": "topic"},
        "queues": queues,
    }
    messenger = symfony.python()

    messenger.dispatch(PARCEL)
    assert symfony.php("work")["fields"] == FIELDS
    symfony.php("send", key="post.from.php")
    messenger.consume(limit=1)

    assert symfony.calls[0][3].last(RoutingKeyStamp).routing_key == "post.from.php"


@on("rabbitmq", "rabbitmq4")
@pytest.mark.parametrize("peer", ["symfony", None])
def test_listing_spends_none_of_phps_retries(symfony, peer):
    symfony.php("send")
    messenger = symfony.python(peer=peer)

    for _ in range(3):
        wait_until(lambda: stored(messenger))
    received = symfony.php("work", handler="must run")

    assert received["fields"] == FIELDS
    assert symfony.php_errors == "The handler ran."


@on("rabbitmq")
def test_listing_phps_failures_leaves_them_fit_to_retry(symfony):
    symfony.php("send")
    symfony.php("work", handler="throws", failures=symfony.failed)
    messenger = symfony.python()

    first, second = (wait_until(lambda: failures(messenger)) for _ in range(2))
    retried = symfony.php("work", symfony.failed, handler="must run")

    assert first[0].id == second[0].id
    assert retried["origin"] == "work"
    assert symfony.php_errors == "The handler ran."


@on("rabbitmq")
def test_what_a_python_worker_gives_back_spends_none_of_phps_retries(symfony):
    symfony.php("send")
    receiver = symfony.rig.receiver(symfony.python(), "work", "work")

    receiver.release(take(receiver, 1))
    symfony.php("work", handler="must run")

    assert symfony.php_errors == "The handler ran."
