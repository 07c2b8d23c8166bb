"""The folders of one queue, and the moves of a file between them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bridge.transports.base import State
from bridge.transports.filesystem import layout
from bridge.transports.filesystem.delays import NEARLY_DUE, DelayTree


class QueueFolders:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.waiting = root / "waiting"
        self.claimed = root / "claimed"
        self._delayed = DelayTree(root / "delayed")

    def folder_for(self, name: str, now: int) -> Path:
        """Where an unclaimed message belongs."""
        if layout.due_time(name) > now + NEARLY_DUE:
            return self._delayed.folder_for(name)
        return self.waiting

    def survey(self, now: int) -> Iterator[tuple[Path, str, State]]:
        """The folder, name and state of every message."""
        # Read against the way that messages move, so that one on the move is not counted twice.
        for name in layout.names_in(self.claimed):
            is_held = layout.lease_end(name) > now
            yield self.claimed, name, "in progress" if is_held else _state_of(name, now)
        for name in layout.names_in(self.waiting):
            yield self.waiting, name, _state_of(name, now)
        for folder, name in self._delayed.files():
            yield folder, name, _state_of(name, now)

    def nearly_due(self, now: int) -> Iterator[tuple[Path, str]]:
        """The delayed messages that now belong in `waiting`."""
        return self._delayed.files_nearly_due(now)

    def claim(self, path: Path, name: str, until: int, owner: str) -> Path | None:
        """None if somebody else has renamed the file first."""
        try:
            return path.rename(self.claimed / f"{name}~{until}~{owner}")
        except FileNotFoundError:
            return None

    def put_in_place(self, path: Path, now: int) -> None:
        """Move a message, unclaimed, to where it belongs. Somebody else may have been quicker."""
        name = layout.unclaimed_name(path.name)
        folder = self.folder_for(name, now)
        with suppress(FileNotFoundError):
            layout.make_durably(folder, within=self._root)
            path.rename(folder / name)


def _state_of(name: str, now: int) -> State:
    return "delayed" if layout.due_time(name) > now else "ready"
