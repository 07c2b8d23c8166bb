"""One exchange's rows in the table of bindings."""

import secrets
from collections.abc import Collection

from sqlalchemy import Table

from bridge.routing.topics import Binding
from bridge.transports.sql.database import Database, Run

_KEY = ("exchange", "queue_name", "binding_key")


class BindingRows:
    """A row without a queue holds a random key that changes with the others: their version."""

    def __init__(self, database: Database, table: Table, exchange: str | None) -> None:
        self._exchange = exchange
        self._ours = f"FROM {database.quote(table)} WHERE exchange = ?"
        self._insert = (
            f"INSERT INTO {database.quote(table)} ({', '.join(_KEY)}) VALUES (?, ?, ?) "
            + database.dialect.lock_existing(_KEY)
        )

    def version(self, run: Run) -> list[Binding]:
        return self._select(run, "queue_name = ''")

    def read(self, run: Run) -> list[Binding]:
        return self._select(run, "queue_name <> ''")

    def add(self, run: Run, bindings: Collection[Binding]) -> None:
        if missing := set(bindings).difference(self.read(run)):
            for binding in sorted(missing):
                run(self._insert, self._exchange, *binding)
            self._renew_version(run)

    def remove(self, run: Run, bindings: Collection[Binding]) -> None:
        for binding in bindings:
            statement = f"DELETE {self._ours} AND queue_name = ? AND binding_key = ?"
            run(statement, self._exchange, *binding)
        self._renew_version(run)

    def _renew_version(self, run: Run) -> None:
        run(f"DELETE {self._ours} AND queue_name = ''", self._exchange)
        run(self._insert, self._exchange, "", secrets.token_hex(8))

    def _select(self, run: Run, condition: str) -> list[Binding]:
        rows = run(f"SELECT queue_name, binding_key {self._ours} AND {condition}", self._exchange)
        return [(queue, key) for queue, key in rows]
