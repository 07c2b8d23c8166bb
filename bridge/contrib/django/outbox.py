"""Ties what is dispatched inside `transaction.atomic` to that transaction."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from asgiref.sync import AsyncToSync, sync_to_async

from bridge.awaiting import is_on_loop, wait_for
from bridge.contrib.django.atomic import atomic_connections
from bridge.contrib.django.connections import url_of
from bridge.envelope import Envelope
from bridge.middleware.base import CallNext
from bridge.routing.outgoing import Outgoing, current_transaction
from bridge.routing.sender import Sender
from bridge.stamps import TransactionStamp
from bridge.testing.stand_in import StandIn
from bridge.transports.base import Packet

#: For async handlers that a sync dispatch runs: on their loop, Django shows no transaction.
_outer: ContextVar[Outgoing | None] = ContextVar("outer", default=None)


def join_atomic_block(envelope: Envelope, call_next: CallNext) -> Envelope:
    """A message joins the transaction where it can, and otherwise leaves after the commit."""
    if envelope.all(TransactionStamp) or current_transaction():
        return call_next(envelope)
    atomic = _in_callers_thread(atomic_connections)
    if not atomic:
        outer = _outer.get()
        is_within = outer and outer.is_open and is_on_loop()
        return call_next(envelope.with_stamps(outer) if is_within else envelope)
    held = Outgoing()
    token = _outer.set(held)
    try:
        return call_next(envelope.with_stamps(held)).without(Outgoing)
    finally:
        _outer.reset(token)
        held.is_open = False
        for sender, packets in held.packets.items():
            _in_callers_thread(partial(_place, sender, packets, atomic))


def _in_callers_thread(function: Callable[[], Any]) -> Any:
    """Under `async_to_sync`, the transaction belongs to the thread that waits."""
    if is_on_loop() and getattr(AsyncToSync.executors, "current", None):
        return wait_for(sync_to_async(function)())
    return function()


def _place(sender: Sender, packets: list[Packet], atomic: list[Any]) -> None:
    stop = sender.first_stop
    for connection in atomic:
        if (url := url_of(connection)) and stop.can_join(url):
            stop.deliver_within(_AsSqlAlchemy(connection), packets)
            return
    sender.require_no_transaction()
    if isinstance(stop.transport, StandIn):  # A test may never commit.
        stop.deliver_within(_AsSqlAlchemy(atomic[0]), packets)
        return
    commits = count(1)

    def send_after_the_last() -> None:
        if next(commits) == len(atomic):
            stop.send(packets)

    for connection in atomic:
        connection.on_commit(send_after_the_last)


class _Result(NamedTuple):
    returns_rows: bool
    all: Callable[[], Sequence[Any]]


class _AsSqlAlchemy:
    """As much of SQLAlchemy's connection as the SQL transport uses in a caller's transaction."""

    def __init__(self, django: Any) -> None:
        self.django = django

    def exec_driver_sql(self, statement: str, parameters: Sequence[Any]) -> _Result:
        with self.django.cursor() as cursor:
            # Django writes %s for every database.
            text = statement if "?" not in statement else statement.replace("%", "%%")
            cursor.execute(text.replace("?", "%s"), parameters or None)
            rows = cursor.fetchall() if cursor.description else []
            return _Result(bool(cursor.description), lambda: rows)
