"""Packets that are held back, to leave together: in a chunk, or with a transaction."""

import os
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from bridge.awaiting import is_on_loop, off_loop, wait_for
from bridge.errors import ConfigError
from bridge.routing.sender import Sender
from bridge.transports.base import Packet

Result = TypeVar("Result")

#: Stands for this process. To ask for its id would cost each send a system call.
_process = object()


def _become_another_process() -> None:
    global _process
    _process = object()


os.register_at_fork(after_in_child=_become_another_process)


class Outgoing:
    """As a stamp, this makes the send middleware leave its packets here."""

    def __init__(self) -> None:
        self.packets: dict[Sender, list[Packet]] = {}
        self.size = 0
        self._open_in: object = _process

    @property
    def is_open(self) -> bool:
        """False where nobody will flush it: for a task that comes late, or in a forked child."""
        return self._open_in is _process

    @is_open.setter
    def is_open(self, is_open: bool) -> None:
        self._open_in = _process if is_open else None

    def add(self, packed: Iterable[tuple[Sender, Packet]]) -> None:
        for sender, packet in packed:
            self.packets.setdefault(sender, []).append(packet)
            self.size += len(packet.body)

    def flush(self, session: Any = None) -> None:
        """Send everything: to the brokers, or into the transaction of a session or connection."""
        packets, self.packets, self.size = self.packets, {}, 0
        if session is None:
            for sender in packets:
                sender.require_no_transaction()
            for sender, batch in packets.items():
                sender.first_stop.send(batch)
        elif packets:
            with_session(session, partial(_store, packets))


class OpenTransaction(Outgoing):
    """What handlers dispatch under the transaction middleware, until it commits."""

    def __init__(self, session: Any) -> None:
        super().__init__()
        self.session = session
        #: What a nested handler raised. Its writes must not be committed, even if that was caught.
        self.failure: Exception | None = None

    def bookmark(self) -> Callable[[], None]:
        """Returns what forgets everything since now, for when a savepoint is rolled back."""
        lengths, failure = {it: len(batch) for it, batch in self.packets.items()}, self.failure

        def forget() -> None:
            self.packets = {it: self.packets[it][:length] for it, length in lengths.items()}
            self.failure = failure

        return forget


open_transaction: ContextVar[OpenTransaction | None] = ContextVar("transaction", default=None)


def current_transaction() -> OpenTransaction | None:
    transaction = open_transaction.get()
    return transaction if transaction and transaction.is_open else None


def with_session(session: Any, work: Callable[[Any], Result]) -> Result:
    """Call `work` with the synchronous side of a session or connection, async or not."""
    if not hasattr(session, "run_sync"):
        return off_loop(work, session)
    if not is_on_loop():
        raise ConfigError(
            f"A TransactionStamp with an {type(session).__name__} needs "
            "`await bus.dispatch_async(...)`."
        )
    result: Result = wait_for(session.run_sync(work))
    return result


def _connection_of(session: Any) -> Any:
    if hasattr(session, "get_bind"):
        from sqlalchemy.exc import UnboundExecutionError

        try:
            return session.connection()
        except UnboundExecutionError:
            raise ConfigError(
                "This session has no single engine. Give the TransactionStamp the right one of "
                "its connections: session.connection(bind_arguments={'mapper': Model})."
            ) from None
    if not hasattr(session, "in_transaction"):
        raise ConfigError(
            f"A TransactionStamp takes an SQLAlchemy Session or Connection, not {session!r}."
        )
    return session


def _store(packets: dict[Sender, list[Packet]], session: Any) -> None:
    connection = _connection_of(session)
    for sender in packets:
        if not sender.first_stop.can_join(connection.engine.url):
            raise ConfigError(
                f"The transport '{sender.name}' cannot join this transaction: it writes to "
                f"{sender.first_stop.transport.address}, and the transaction is on "
                f"{connection.engine.url}. Give it an `outbox:` in that database."
            )
    for sender, batch in packets.items():
        sender.first_stop.deliver_within(connection, batch)
