"""Connections to an SQLite file, which may be deleted or replaced while they are open."""

import fcntl
import os
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.pool import ConnectionPoolEntry

from bridge.transports.sql.connectors.base import Connector
from bridge.transports.sql.endpoint import Endpoint


class SqliteConnector(Connector):
    # A child that inherits an open database believes that it holds the parent's locks.
    survives_fork = False

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._path = Path(endpoint.url.database or "")

    def connect(self, driver: Any, arguments: dict[str, Any]) -> Any:
        return self._open(driver, arguments | {"timeout": 30})

    def connect_with_deadlines(self, driver: Any, arguments: dict[str, Any]) -> Any:
        # SQLite's own waiting soon sleeps 100 ms at a time, so we take over early and try again.
        return self._open(driver, arguments | {"timeout": 0.01})

    def prepare(self, engine: Engine) -> None:
        @event.listens_for(engine, "connect")
        def configure(connection: Any, entry: ConnectionPoolEntry) -> None:
            entry.info["file"] = self._file_identity()
            connection.isolation_level = None
            cursor = connection.cursor()
            cursor.execute("PRAGMA journal_mode=WAL")
            cursor.execute("PRAGMA synchronous=FULL")
            cursor.execute("PRAGMA temp_store=MEMORY")  # Or each savepoint writes a file.
            cursor.close()

        @event.listens_for(engine, "begin")
        def lock_at_once(connection: Connection) -> None:
            # A reader that turns writer fails without waiting, if another has written meanwhile.
            if not connection.get_execution_options().get("read_only"):
                connection.exec_driver_sql("BEGIN IMMEDIATE")

    def is_current(self, entry: ConnectionPoolEntry) -> bool:
        identity = self._file_identity()
        return identity is not None and identity == entry.info["file"]

    def _open(self, driver: Any, arguments: dict[str, Any]) -> Any:
        if not self._path.exists() and self._path.parent.is_dir():
            self._start_new_file()
        return driver.connect(str(self._path), **arguments | {"check_same_thread": False})

    def _start_new_file(self) -> None:
        """The log of a deleted file may remain, and while it is open it would spoil a new one."""
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # Or we could delete the log of another's new file.
            if not self._path.exists():
                for suffix in ("-wal", "-shm"):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
                self._path.touch(mode=0o644)
        finally:
            fcntl.flock(folder, fcntl.LOCK_UN)  # A child forked meanwhile would keep the lock.
            os.close(folder)

    def _file_identity(self) -> int | None:
        try:
            return self._path.stat().st_ino
        except OSError:
            return None
