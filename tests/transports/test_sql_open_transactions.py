"""A row that somebody has inserted and not yet committed holds up nobody else."""

from contextlib import closing, contextmanager
from datetime import datetime

import pytest
from sqlalchemy import NullPool, create_engine, select

from bridge.outbox.inbox import RECORDS, Inbox
from bridge.stamps import TransactionStamp
from bridge.testing.probe import Probe
from tests.support.apps import on, stored


@contextmanager
def open_transaction(messenger):
    engine = create_engine(messenger.transport("work").database.url, poolclass=NullPool)
    with engine.connect() as connection, connection.begin() as transaction:
        yield connection
        transaction.rollback()


def small_backlog(rig, size=20, **options):
    """In a table of its own, which is small enough that MySQL would rather scan it."""
    table = rig.name("small").replace("-", "_")
    messenger = rig.open({"work": rig.queue("work", table_name=table, send_timeout=3, **options)})
    messenger.dispatch_many(map(Probe, range(size)))
    return messenger


@on("postgresql", "mysql")
@pytest.mark.parametrize("options", [{}, {"keep_handled": 0.001}], ids=["deleted", "kept"])
def test_a_worker_claims_renews_releases_and_acknowledges(rig, options):
    messenger = small_backlog(rig, **options)
    receiver = messenger.transport("work").receiver(messenger.source("work").queues[0])

    with closing(receiver), open_transaction(messenger) as connection:
        messenger.dispatch(Probe(-1), TransactionStamp(connection))
        claimed = receiver.receive(20, 0)
        receiver.renew(claimed)
        receiver.release(claimed)
        receiver.ack(receiver.receive(20, 0))

        assert stored(messenger) == []


@on("postgresql", "mysql")
@pytest.mark.parametrize("size", [20, 2000])
def test_a_listing_removes_its_messages(rig, size):
    messenger = small_backlog(rig, size)
    work = messenger.transport("work")

    with open_transaction(messenger) as connection:
        messenger.dispatch(Probe(-1), TransactionStamp(connection))
        with work.browse(messenger.source("work").queues[0]) as listing:
            listing.remove(list(listing.messages))

        assert stored(messenger) == []


@on("postgresql", "mysql")
def test_the_inbox_forgets_expired_records(rig):
    messenger = small_backlog(rig)
    database = messenger.transport("work").database
    inbox = Inbox(database, {"work": 60}, {"work": messenger.source("work").sender})
    inbox.setup()
    queue = rig.name("inbox")
    expired = {"queue_name": queue, "handler": "", "message_key": "", "expires_at": datetime.min}
    records = [expired | {"id": f"{queue}{number}"} for number in range(21)]
    database.write(lambda connection: connection.execute(RECORDS.insert(), records[1:]))

    with open_transaction(messenger) as connection:
        connection.execute(RECORDS.insert(), records[0])
        inbox.tend()

    left = select(RECORDS).where(RECORDS.c.queue_name == queue)
    assert database.read(lambda connection: connection.execute(left).all()) == []
