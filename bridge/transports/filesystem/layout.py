"""A message's file never changes. Its state is in its name, and changes by atomic renames.

QUEUE/waiting/<due time>-<random>.<crashes>
QUEUE/delayed/<folders for the due time>/<the same>
QUEUE/claimed/<the same>~<end of the lease>~<owner>
"""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from bridge.headers import CRASHES
from bridge.transports.base import Delivery
from bridge.transports.wrapping import unwrap

_NAME = re.compile(r"\d{20}-[0-9a-f]+\.\d+(~\d+~[0-9a-f]+)?")


def safe_name(name: str) -> str:
    """One path component, whatever the name. Those with a leading dot are kept for our own use."""
    return re.sub(r"^\.", "%2E", quote(name, safe=""))


def names_in(folder: Path) -> list[str]:
    """Messages in the order of their due time. Stray files are no messages."""
    try:
        return sorted(filter(_NAME.fullmatch, os.listdir(folder)))  # noqa: PTH208
    except FileNotFoundError:
        return []


def due_time(name: str) -> int:
    return int(name[:20])


def lease_end(name: str) -> int:
    return int(name.split("~")[1])


def unclaimed_name(name: str) -> str:
    return name.partition("~")[0]


def read_message(queue: str, path: Path) -> Delivery:
    body, headers = unwrap(path.read_bytes())
    if crashes := int(unclaimed_name(path.name).rpartition(".")[2]):
        headers[CRASHES] = crashes
    return Delivery(body, headers, queue, path)


def write_durably(files: Iterable[tuple[Path, bytes]]) -> None:
    """All are written before any is synced, so that they share the journal's commit."""
    paths = []
    for path, content in files:
        path.write_bytes(content)
        paths.append(path)
    for path in paths:
        sync(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_durably(*folders: Path, within: Path | None = None) -> None:
    """All are made before any is synced, so that they share the journal's commit.

    A new folder below `within` gets its parent's permissions, for workers that run as other users.
    """
    made: list[Path] = []
    for folder in folders:
        _make(folder, made)
    for folder in made:
        if within in folder.parents:
            with suppress(PermissionError):  # Another user made it at the same moment.
                shutil.copymode(folder.parent, folder)
    for parent in {folder.parent for folder in made}:
        sync(parent)


def _make(folder: Path, made: list[Path]) -> None:
    if not folder.is_dir():
        _make(folder.parent, made)
        folder.mkdir(exist_ok=True)
        made.append(folder)
