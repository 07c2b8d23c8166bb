"""The index that keeps claims fast in a backlog. Doctrine's schema tools drop it."""

import logging
import time
from functools import partial

from sqlalchemy import Connection, Table, inspect

from bridge.errors import TransportError
from bridge.transports.options import SqlOptions
from bridge.transports.sql.database import Database
from bridge.transports.sql.endpoint import Use

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKS = 60
_SECONDS_AFTER_A_FAILURE = 600
_MOST_BUILDING_SECONDS = 5


class ClaimIndex:
    def __init__(self, database: Database, table: Table, options: SqlOptions) -> None:
        self._database = database
        self._table = table
        self._options = options
        (self._index,) = table.indexes
        self._is_present = False
        self._check_at = 0.0

    def check_soon(self) -> None:
        """After an error, which a hint causes if the index has been dropped."""
        if self._is_present:
            self._is_present = False
            self._check_at = 0.0

    @property
    def hint(self) -> str:
        """SQL to follow the table's name. Left to choose, MariaDB may read every delayed row."""
        if self._is_present and self._database.dialect.name == "mysql":
            return f"FORCE INDEX (`{self._index.name}`)"
        return ""

    def build(self) -> None:
        self._build_through(self._database)

    def restore_if_due(self) -> None:
        if time.monotonic() < self._check_at:
            return
        is_present = self._look()
        self._check_at = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        if is_present:
            return
        problem = self._try_building() if self._options.auto_setup else "auto_setup is off"
        # After a failure too, since another worker may have built it just now.
        if not self._look():
            self._check_at = time.monotonic() + _SECONDS_AFTER_A_FAILURE
            logger.warning(
                "The index %s is missing (%s), so a backlog is slow to consume. "
                "Run `messenger setup-transports`.",
                self._index.name,
                problem,
            )

    def _try_building(self) -> str | None:
        """Only briefly: senders wait for the build, and so do this queue's renewals."""
        seconds = min(_MOST_BUILDING_SECONDS, self._options.lease / 3)
        try:
            self._build_through(self._database.for_use(Use.QUEUES, seconds))
        except TransportError as error:
            return str(error)
        return None

    def _build_through(self, database: Database) -> None:
        database.write(partial(self._index.create, checkfirst=True))

    def _look(self) -> bool:
        self._is_present = self._database.read(self._exists)
        return self._is_present

    def _exists(self, connection: Connection) -> bool:
        table = self._table
        return inspect(connection).has_index(table.name, str(self._index.name), table.schema)
