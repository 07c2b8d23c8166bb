"""Lets a claim skip the deleted rows at the head of the index.

While an old transaction is open anywhere on the server, handled rows cannot be cleaned away, and
a scan from the head passes them all. Once that is slow, we keep a floor: a time below which the
queue has no rows but a few stragglers, whose ids we know. Stragglers are claimed or uncommitted,
and a claim starts lower as soon as one of them is free.

A row that is inserted with a time from the past, such as by a sender whose clock is behind, lands
below the floor. So now and then a sweep from the head sets the floor anew.
"""

from abc import ABC, abstractmethod
from datetime import datetime
from time import monotonic
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from bridge.transports.sql.database import Run

if TYPE_CHECKING:
    from bridge.transports.sql.transport import SqlTransport

_SLOW_SCAN_SECONDS = 0.001
#: Sweeps take a hundredth of the time, within these bounds.
_PAUSE_PER_SWEEP_SECOND = 100
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 60
#: A row's time is read just before its INSERT shows on the server.
_INSERT_SECONDS = 0.25
_MOST_STRAGGLERS = 5000
_HEAD = datetime(1000, 1, 1)  # The earliest time that MySQL supports.


class ScanStart(ABC):
    #: SQL for the seconds that the statement has taken. Our clock would count waits for the GIL.
    _elapsed: str

    def __init__(self, transport: "SqlTransport", queue: str) -> None:
        self._transport = transport
        self._database = transport.database
        self._queue = queue
        #: No row that can be claimed is due before this. None while claims start at the head.
        self.time: datetime | None = None
        self._floor = _HEAD
        self._stragglers: list[int] = []
        self._sweep_at = 0.0

    @property
    def _rows(self) -> str:
        return f"FROM {self._transport.table} {self._transport.index.hint} WHERE queue_name = ?"

    def update(self) -> None:
        if monotonic() >= self._sweep_at:
            self._sweep()
        elif self.time:
            self._advance(self._floor, self._stragglers)

    def _sweep(self) -> None:
        seconds = self._database.read(self._time_a_scan)
        if seconds < _SLOW_SCAN_SECONDS:
            self.time = None
        else:
            self._advance(_HEAD, [])
        pause = min(max(seconds * _PAUSE_PER_SWEEP_SECOND, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._sweep_at = monotonic() + pause

    def _time_a_scan(self, connection: Connection) -> float:
        self._database.tune_for_queue(connection)
        first = f"SELECT id {self._rows} ORDER BY available_at, id LIMIT 1"
        statement = f"SELECT count(*), {self._elapsed} FROM ({first}) AS first_row"
        [(_, seconds)] = self._database.run_on(connection)(statement, self._queue)
        return float(seconds)

    def _advance(self, floor: datetime, stragglers: list[int]) -> None:
        def survey(connection: Connection) -> tuple[datetime, list[int], datetime]:
            self._database.tune_for_queue(connection)
            return self._survey(self._database.run_on(connection), floor, stragglers)

        try:
            self._floor, self._stragglers, self.time = self._database.read(survey)
        except BaseException:
            self._sweep_at = 0
            raise

    def _survey(
        self, run: Run, floor: datetime, stragglers: list[int]
    ) -> tuple[datetime, list[int], datetime]:
        """Returns the new floor, its stragglers, and where the next claim starts."""
        [(recent,)] = run(f"SELECT {self._database.dialect.clock(-_INSERT_SECONDS)}")
        recent = recent.replace(microsecond=0)
        floor = self._lowered_for_commits(run, floor, recent)
        between = f"{self._rows} AND available_at >= ? AND available_at < ?"
        first_free = run(
            f"SELECT available_at {between} AND {self._transport.unclaimed} "
            "ORDER BY available_at LIMIT 1",
            self._queue,
            floor,
            recent,
        )
        new_floor = first_free[0][0] if first_free else recent
        known = self._look_up(run, stragglers)
        start = min([new_floor, *(due for _, due, is_free in known if is_free)])

        self._see_uncommitted(run)
        remaining = {row_id for row_id, _, _ in self._look_up(run, stragglers)}
        room = max(_MOST_STRAGGLERS - len(remaining), 1)
        passed = run(
            f"SELECT id, available_at {between} ORDER BY available_at LIMIT {room}",
            self._queue,
            floor,
            new_floor,
        )
        if len(passed) == room:
            new_floor = passed[-1][1]
        remaining.update(row_id for row_id, due in passed if due < new_floor)
        return new_floor, sorted(remaining), min(start, new_floor)

    def _look_up(self, run: Run, ids: list[int]) -> list[tuple[int, datetime, bool]]:
        """The rows that are still in the queue, each with its time and whether it is free."""
        if not ids:
            return []
        condition, parameters = self._database.dialect.any_of("id", ids)
        rows = run(
            f"SELECT queue_name, id, available_at, {self._transport.unclaimed} "
            f"FROM {self._transport.table} WHERE {condition}",
            *parameters,
        )
        return [(row_id, due, free) for queue, row_id, due, free in rows if queue == self._queue]

    @abstractmethod
    def _lowered_for_commits(self, run: Run, floor: datetime, recent: datetime) -> datetime:
        """The floor, low enough for rows that have been committed since the last survey."""

    @abstractmethod
    def _see_uncommitted(self, run: Run) -> None:
        """Let the following statements see uncommitted rows, if the database can."""


class _PostgresScanStart(ScanStart):
    """PostgreSQL hides uncommitted rows, but tells which transactions write to the table."""

    _elapsed = "extract(epoch FROM clock_timestamp() - statement_timestamp())"

    def __init__(self, transport: "SqlTransport", queue: str) -> None:
        super().__init__(transport, queue)
        #: For each open transaction that writes to the table, the earliest time of its rows.
        self._writers: dict[str, datetime] = {}
        self._last_survey = _HEAD

    def _lowered_for_commits(self, run: Run, floor: datetime, recent: datetime) -> datetime:
        locks = run(
            "SELECT virtualtransaction FROM pg_locks "
            "WHERE relation = ?::regclass AND mode = 'RowExclusiveLock'",
            self._transport.table,
        )
        writers = {name: self._writers.get(name, self._last_survey) for (name,) in locks}
        ended = [since for name, since in self._writers.items() if name not in writers]
        self._writers, self._last_survey = writers, recent
        return min([floor, *ended])

    def _see_uncommitted(self, run: Run) -> None:
        pass


class _MysqlScanStart(ScanStart):
    """MySQL shows uncommitted rows on request, so they are stragglers like any other."""

    _elapsed = "TIMESTAMPDIFF(MICROSECOND, NOW(6), SYSDATE(6)) / 1e6"

    def _lowered_for_commits(self, run: Run, floor: datetime, recent: datetime) -> datetime:
        return floor

    def _see_uncommitted(self, run: Run) -> None:
        run("COMMIT")
        run("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
        run("BEGIN")


def scan_start_for(transport: "SqlTransport", queue: str) -> ScanStart | None:
    """SQLite needs none: its index holds no deleted rows."""
    if transport.database.dialect.name == "postgresql":
        return _PostgresScanStart(transport, queue)
    if transport.database.dialect.name == "mysql":
        return _MysqlScanStart(transport, queue)
    return None
