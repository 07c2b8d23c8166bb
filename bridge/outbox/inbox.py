"""Remembers what has been handled, in the transaction of the handler's own changes."""

import hashlib
import json
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from sqlalchemy import Column, Connection, MetaData, String, Table, Text, select, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from bridge.envelope import Batch, Envelope
from bridge.errors import TransportMisconfigured, UnrecoverableError
from bridge.handlers.discovery import Handler
from bridge.messages import key_of
from bridge.routing.outgoing import Outgoing
from bridge.routing.sender import Sender
from bridge.stamps import MessageIdStamp, ReceivedStamp, SkipHandlersStamp
from bridge.transports.base import Packet
from bridge.transports.sql.database import Database
from bridge.transports.sql.tables import LONG_TEXT, MYSQL_TABLE, PRECISE_TIME
from bridge.transports.wrapping import unwrap, wrap

RECORDS = Table(
    "messenger_inbox",
    MetaData(),
    # A hash of the next three, which together could be too long for an index.
    Column("id", String(64), primary_key=True),
    Column("queue_name", Text, nullable=False),
    Column("handler", Text, nullable=False),
    Column("message_key", Text, nullable=False),
    Column("expires_at", PRECISE_TIME, nullable=False, index=True),
    # What the handler dispatched to other brokers, until they have confirmed it.
    Column("unsent", LONG_TEXT),
    **MYSQL_TABLE,
)

_CLEANED_AT_ONCE = 1000


@dataclass
class Admission:
    """A received envelope, less what has been handled before. None if that is all of it."""

    envelope: Envelope | None
    new_ids: list[str] = field(default_factory=list)
    #: Records whose `unsent` is cleared once the packets have left.
    owing_ids: list[str] = field(default_factory=list)
    owed: list[tuple[Sender, Packet]] = field(default_factory=list)


class Inbox:
    def __init__(
        self, database: Database, retention: Mapping[str, float], senders: Mapping[str, Sender]
    ) -> None:
        """`retention` gives, for each transport that has an inbox, the seconds to remember."""
        self._database = database
        self._retention = retention
        self._senders = senders
        self._insert = database.dialect.insert_if_absent(RECORDS).execution_options(
            preserve_rowcount=True
        )
        self._has_table = False
        self._clean_at = 0.0

    def covers(self, envelope: Envelope) -> bool:
        received = envelope.last(ReceivedStamp)
        return received is not None and received.transport_name in self._retention

    def setup(self) -> None:
        self._database.create([RECORDS])
        self._has_table = True

    def tend(self) -> None:
        """Create the table and forget expired records, outside any handler's transaction."""
        transports = [self._senders[name].transport for name in self._retention]
        if not self._has_table and all(it.topology.options.auto_setup for it in transports):
            self.setup()
        if time.monotonic() >= self._clean_at:
            try:
                is_finished = self._database.write(self._delete_expired) < _CLEANED_AT_ONCE
            except TransportMisconfigured:
                self._has_table = False
                raise
            pause = min(60, *self._retention.values()) if is_finished else 0
            self._clean_at = time.monotonic() + pause

    def admit(self, envelope: Envelope, handlers: Sequence[Handler], session: Session) -> Admission:
        """Record each handler and message. A second worker with the same one waits here."""
        connection, admission = session.connection(), Admission(None)
        if isinstance(batch := envelope.message, Batch):
            name = batch.handler_name
            if new := [it for it in batch.members if self._is_new(connection, it, name, admission)]:
                admission.envelope = Envelope(Batch(name, new), envelope.stamps)
            return admission
        names = [handler.name for handler in handlers]
        done = [name for name in names if not self._is_new(connection, envelope, name, admission)]
        if len(done) < len(names):
            admission.envelope = envelope.with_stamps(SkipHandlersStamp(frozenset(done)))
        return admission

    def remember_unsent(self, admission: Admission, unsent: Outgoing, session: Session) -> None:
        """A redelivery does not run the handler again, so it must find these here instead."""
        if not unsent.packets:
            return
        entries = [
            [sender.name, wrap(packet.body, packet.headers).decode(), packet.delay, packet.queue]
            for sender, packets in unsent.packets.items()
            for packet in packets
        ]
        record = update(RECORDS).where(RECORDS.c.id == admission.new_ids[0])
        session.execute(record.values(unsent=json.dumps(entries)))
        admission.owing_ids.append(admission.new_ids[0])

    def mark_sent(self, ids: Collection[str]) -> None:
        statement = update(RECORDS).where(RECORDS.c.id.in_(ids)).values(unsent=None)
        self._database.write(lambda connection: connection.execute(statement))

    def _delete_expired(self, connection: Connection) -> int:
        expired = select(RECORDS.c.id).where(
            RECORDS.c.expires_at < _now(), RECORDS.c.unsent.is_(None)
        )
        ids = connection.scalars(expired.limit(_CLEANED_AT_ONCE)).all()
        self._database.delete_ids(connection, RECORDS, ids)
        return len(ids)

    def _is_new(
        self, connection: Connection, envelope: Envelope, handler_name: str, admission: Admission
    ) -> bool:
        received = envelope.all(ReceivedStamp)[-1]
        identity = (received.queue, handler_name, _message_key(envelope))
        record_id = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        record = {
            "id": record_id,
            "queue_name": received.queue,
            "handler": handler_name,
            "message_key": json.dumps(identity[2][:500]),
            "expires_at": _now() + timedelta(seconds=self._retention[received.transport_name]),
        }
        try:
            is_inserted = connection.execute(self._insert, record).rowcount
        except DBAPIError as error:
            if self._database.lacks_table(error):
                self._has_table = False
            raise
        if is_inserted:
            admission.new_ids.append(record_id)
            return True
        unsent = connection.scalar(select(RECORDS.c.unsent).where(RECORDS.c.id == record_id))
        if unsent and record_id not in admission.owing_ids:
            admission.owing_ids.append(record_id)
            for name, wrapped, delay, queue in json.loads(unsent):
                packet = Packet(*unwrap(wrapped.encode()), delay, queue)
                admission.owed.append((self._senders[name], packet))
        return False


def _message_key(envelope: Envelope) -> str:
    message = envelope.message
    if (key := key_of(message, "idempotency_key")) is not None:
        # One handler may take both OrderPlaced 7 and OrderCancelled 7.
        return f"{message.message_name}:{key}"
    if stamp := envelope.last(MessageIdStamp):
        return stamp.message_id
    raise UnrecoverableError(
        f"The inbox cannot tell copies of {message.message_name} apart: the message has no id "
        "(Symfony sends none). Give its class an idempotency_key."
    )


def _now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)
