"""Ties what is dispatched inside `transaction.atomic` to that transaction."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from django.db import connections

from bridge.contrib.django.connections import url_of
from bridge.envelope import Envelope
from bridge.middleware.base import CallNext
from bridge.routing.outgoing import Outgoing, current_transaction
from bridge.routing.sender import Sender
from bridge.stamps import TransactionStamp
from bridge.transports.base import Packet


def join_atomic_block(envelope: Envelope, call_next: CallNext) -> Envelope:
    """A message joins the transaction where it can, and otherwise leaves after the commit."""
    atomic = [it for it in connections.all(initialized_only=True) if _is_in_own_block(it)]
    if not atomic or envelope.all(TransactionStamp) or current_transaction():
        return call_next(envelope)
    held = Outgoing()
    try:
        return call_next(envelope.with_stamps(held)).without(Outgoing)
    finally:
        held.is_open = False
        for sender, packets in held.packets.items():
            _place(sender, packets, atomic)


def _is_in_own_block(connection: Any) -> bool:
    """The block in which a TestCase runs never commits, and stands for no transaction."""
    return any(not getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)


def _place(sender: Sender, packets: list[Packet], atomic: list[Any]) -> None:
    for connection in atomic:
        if (url := url_of(connection)) and sender.first_stop.can_join(url):
            sender.first_stop.deliver_within(_AsSqlAlchemy(connection), packets)
            return
    sender.require_no_transaction()
    atomic[0].on_commit(partial(sender.first_stop.send, packets))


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
