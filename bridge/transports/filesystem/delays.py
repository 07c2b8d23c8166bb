"""Delayed messages wait in a tree of folders, so that a poll reads none that is not nearly due.

A folder is named for the first digits of the due times in it. The four levels span about twelve
days, three hours, a hundred seconds and one second.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bridge.transports.filesystem import layout

_DIGITS_OF_LEVELS = (5, 7, 9, 11)
#: A message that is due within this many nanoseconds stays among the ready ones.
NEARLY_DUE = 2_000_000_000


class DelayTree:
    def __init__(self, root: Path) -> None:
        self.root = root

    def folder_for(self, name: str) -> Path:
        return self.root.joinpath(*(name[:digits] for digits in _DIGITS_OF_LEVELS))

    def files(self) -> Iterator[tuple[Path, str]]:
        """The folder and name of every message, in the order of their due time."""
        return self._walk(self.root, 0, None)

    def files_nearly_due(self, now: int) -> Iterator[tuple[Path, str]]:
        """Those due by the end of this second. Empty folders of the past are removed on the way."""
        return self._walk(self.root, 0, f"{now:020}")

    def _walk(self, folder: Path, level: int, until: str | None) -> Iterator[tuple[Path, str]]:
        if level == len(_DIGITS_OF_LEVELS):
            for name in layout.names_in(folder):
                yield folder, name
            return
        for span in _spans_in(folder):
            if until and span > until:
                return
            yield from self._walk(folder / span, level + 1, until)
            if until and not until.startswith(span):
                with suppress(OSError):  # Another worker was quicker, or a sender was slow.
                    (folder / span).rmdir()


def _spans_in(folder: Path) -> list[str]:
    try:
        return sorted(filter(str.isdigit, os.listdir(folder)))  # noqa: PTH208
    except FileNotFoundError:
        return []
