"""A clock that all users of a folder share, and that does not jump when the system's is set."""

import hashlib
import os
import secrets
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from bridge.transports.rising import RisingTimes

_TRUSTED_FOR_NS = 1_000_000_000


class FolderClock:
    """Nanoseconds since the machine started, plus an offset that brings them near the date.

    The first user after each boot writes the offset into a file. That file's modification time
    follows the clock, so that the next boot can go on from there.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offset: int | None = None
        self._read_at = 0
        self._times = RisingTimes()

    def now(self) -> int:
        boot = boot_name()
        if boot is None:
            return time.time_ns()
        if self._offset is None or _uptime() >= self._read_at:
            self._offset = self._agree_on_offset(self._folder / boot)
            self._read_at = _uptime() + _TRUSTED_FOR_NS
        return _uptime() + self._offset

    def unique_now(self) -> int:
        """Later than every earlier answer, which keeps one sender's messages in order."""
        return self._times.next(self.now())

    def _agree_on_offset(self, record: Path) -> int:
        offset = self._offset or self._starting_time() - _uptime()
        # Someone who only looks may find no folder, or have no right to write in it.
        with suppress(OSError, ValueError):
            if not record.exists():
                _create_once(record, str(offset))
            offset = int(record.read_text())
            now = _uptime() + offset
            os.utime(record, ns=(now, now))
        return offset

    def _starting_time(self) -> int:
        times = [time.time_ns()]
        with suppress(OSError):
            times += [record.stat().st_mtime_ns for record in self._folder.iterdir()]
        return max(times)


@cache
def boot_name() -> str | None:
    """The same for all processes that count from one start. Only Linux tells."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        return None
    with suppress(OSError):  # A container may count from a start of its own.
        identity += Path("/proc/self/timens_offsets").read_bytes()
    return hashlib.sha256(identity).hexdigest()[:16]


def _uptime() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def _create_once(file: Path, text: str) -> None:
    """Of several who try, one succeeds, and nobody sees the file half written."""
    file.parent.mkdir(exist_ok=True)
    draft = file.with_suffix(f".{secrets.token_hex(6)}")
    try:
        draft.write_text(text)
        with suppress(FileExistsError):
            os.link(draft, file)
    finally:
        draft.unlink(missing_ok=True)
