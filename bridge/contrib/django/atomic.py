"""Finds the transactions that `transaction.atomic` has open in this process."""

import os
from typing import Any

from django.conf import settings
from django.db import connections

#: For each connection that a fork found in a transaction: its list of blocks, and the outermost.
_inherited: list[tuple[list[Any], Any]] = []


def atomic_connections() -> list[Any]:
    return [
        connection
        for connection in connections.all(initialized_only=True)
        if _outermost_block(connection) and not _is_inherited(connection)
    ]


def _outermost_block(connection: Any) -> Any:
    """The block in which a TestCase runs never commits, and stands for no transaction."""
    for block in connection.atomic_blocks:
        if not getattr(block, "_from_testcase", False):
            return block
    return None


def _is_inherited(connection: Any) -> bool:
    """Only the parent commits such a transaction. A child that reconnects gets a new list."""
    return any(
        blocks is connection.atomic_blocks and outermost is _outermost_block(connection)
        for blocks, outermost in _inherited
    )


def _note_inherited() -> None:
    if settings.configured:
        for connection in atomic_connections():
            _inherited.append((connection.atomic_blocks, _outermost_block(connection)))


os.register_at_fork(after_in_child=_note_inherited)
