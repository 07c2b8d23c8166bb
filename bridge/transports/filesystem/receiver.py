"""Claims files by renaming them. Of two workers that try, the kernel lets one succeed."""

import secrets
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from bridge.headers import CRASHES
from bridge.transports.base import Delivery
from bridge.transports.filesystem import layout
from bridge.transports.filesystem.delays import NEARLY_DUE
from bridge.transports.storing import PollingReceiver

if TYPE_CHECKING:
    from bridge.transports.filesystem.transport import FilesystemTransport

#: A backlog is listed once and worked through, so listing takes at most this share of the time.
_LISTING_SHARE = 0.05
#: Seconds for which one poll may move delayed messages. The next poll goes on with the rest.
_LONGEST_MOVE = 1


class FilesystemReceiver(PollingReceiver):
    def __init__(self, transport: "FilesystemTransport", queue: str) -> None:
        super().__init__(transport, queue)
        self._transport = transport
        self._folders = transport.folders_of(queue)
        self._clock = transport.clock
        self._owner = secrets.token_hex(8)
        self._candidates: deque[str] = deque()
        self._list_at = 0.0
        self._tidy_at = 0.0

    def _claim(self, limit: int, timeout: float) -> list[Delivery]:
        with self._transport.translating:
            if time.monotonic() >= self._tidy_at:
                self._tidy_at = time.monotonic() + self.renew_interval
                with suppress(FileNotFoundError):  # Another worker is tidying too.
                    self._transport.tidy(older_than=self.lease)
            deliveries = self._take(limit) if time.monotonic() < self._list_at else []
            if not deliveries:
                self._list()
                deliveries = self._take(limit)
            return deliveries

    def _list(self) -> None:
        folders, now = self._folders, self._clock.now()
        # Without this folder every rename fails, which would look like an empty queue.
        folders.claimed.stat()
        self._put_in_place(folders.nearly_due(now), now)

        started = time.monotonic()
        expired = [
            name
            for name in layout.names_in(folders.claimed)
            if layout.lease_end(name) <= now and layout.due_time(name) <= now
        ]
        waiting = layout.names_in(folders.waiting)
        due = waiting[: bisect_right(waiting, now, key=layout.due_time)]
        self._candidates = deque(expired + due)
        self._list_at = started + (time.monotonic() - started) / _LISTING_SHARE

        # A sender that has no tree of delays leaves them here, where each poll would list them.
        far_off = waiting[bisect_right(waiting, now + NEARLY_DUE, key=layout.due_time) :]
        with suppress(OSError):  # A full disk has no room for folders, and must still be drained.
            self._put_in_place(((folders.waiting, name) for name in far_off), now)

    def _put_in_place(self, files: Iterable[tuple[Path, str]], now: int) -> None:
        deadline = time.monotonic() + min(_LONGEST_MOVE, self.renew_interval / 2)
        for folder, name in files:
            self._folders.put_in_place(folder / name, now)
            if time.monotonic() > deadline:
                return

    def _take(self, limit: int) -> list[Delivery]:
        deliveries: list[Delivery] = []
        while self._candidates and len(deliveries) < limit:
            name = self._candidates.popleft()
            was_claimed = "~" in name
            folder = self._folders.claimed if was_claimed else self._folders.waiting
            if path := self._lease(folder / name):
                deliveries.append(layout.read_message(self.queue, path))
                deliveries[-1].redelivered = was_claimed
        return deliveries

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        with self._transport.translating:
            for delivery in deliveries:
                delivery.receipt.unlink(missing_ok=True)

    def release(self, deliveries: Sequence[Delivery]) -> None:
        with self._transport.translating:
            for path in sorted((delivery.receipt for delivery in deliveries), reverse=True):
                with suppress(FileNotFoundError):
                    released = path.rename(self._folders.waiting / layout.unclaimed_name(path.name))
                    self._candidates.appendleft(released.name)

    def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        lost = []
        with self._transport.translating:
            for delivery in deliveries:
                if path := self._lease(delivery.receipt):
                    delivery.receipt = path
                else:
                    lost.append(delivery)
        return lost

    def record_crash(self, delivery: Delivery) -> Delivery | None:
        stem = delivery.receipt.name.partition(".")[0]
        with self._transport.translating:
            path = self._lease(delivery.receipt, f"{stem}.{delivery.crashes + 1}")
            if path is None:
                return None
            delivery.receipt, delivery.headers[CRASHES] = path, delivery.crashes + 1
            layout.sync(self._folders.claimed)
        return delivery

    def _lease(self, path: Path, name: str | None = None) -> Path | None:
        """None if another worker has renamed the file first."""
        end = self._clock.now() + round(self.lease * 1e9)
        return self._folders.claim(path, name or layout.unclaimed_name(path.name), end, self._owner)
