"""The rejects of queued imports. Any worker may find one, so they are kept in the database."""

import json
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    MetaData,
    String,
    Table,
    or_,
    select,
    tuple_,
    update,
)

from bridge.importer.rejects import Reject
from bridge.transports.sql.database import Database
from bridge.transports.sql.tables import LONG_TEXT, MYSQL_TABLE

REJECTS = Table(
    "messenger_import_rejects",
    MetaData(),
    Column("importer", String(190), primary_key=True),
    Column("run", BigInteger, primary_key=True, autoincrement=False),
    Column("line", BigInteger, primary_key=True, autoincrement=False),
    Column("reject", LONG_TEXT, nullable=False),
    Column("is_reported", Boolean, nullable=False),
    **MYSQL_TABLE,
)


class RejectLog:
    def __init__(self, database: Database, importer: str) -> None:
        self._database = database
        self._importer = importer

    def add(self, connection: Connection, run: int, rejects: Sequence[Reject]) -> None:
        shared = {"importer": self._importer, "run": run, "is_reported": False}
        if rows := [
            {**shared, "line": it.line, "reject": json.dumps(it._asdict())} for it in rejects
        ]:
            connection.execute(self._database.dialect.insert_if_absent(REJECTS), rows)

    def report(self, runs: Collection[int]) -> Iterator[Reject]:
        """Those of these runs, and any that no command has reported yet."""
        after = (-1, -1)
        while page := self._database.write(partial(self._take_page, runs, after)):
            yield from (Reject(**json.loads(row.reject)) for row in page)
            after = (page[-1].run, page[-1].line)

    def _take_page(
        self, runs: Collection[int], after: tuple[int, int], connection: Connection
    ) -> Sequence[Any]:
        position = tuple_(REJECTS.c.run, REJECTS.c.line)
        ours = REJECTS.c.importer == self._importer
        is_wanted = or_(~REJECTS.c.is_reported, REJECTS.c.run.in_(runs))
        query = select(REJECTS).where(ours, is_wanted, position > after)
        page = connection.execute(query.order_by(*position).limit(500)).all()
        if page:
            taken = update(REJECTS).where(ours, position.in_([(it.run, it.line) for it in page]))
            connection.execute(taken.values(is_reported=True))
        return page
