"""Sending to, counting and listing queues in a folder."""

import json
import os
import secrets
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from bridge.errors import ConfigError, TransportError, TransportMisconfigured
from bridge.routing.topics import Binding
from bridge.transports.base import Counts, Delivery, Receiver, State, TransportContext
from bridge.transports.drivers import Translating
from bridge.transports.dsn import Dsn
from bridge.transports.filesystem import layout
from bridge.transports.filesystem.bindings import BindingFiles
from bridge.transports.filesystem.clock import FolderClock
from bridge.transports.filesystem.queue import QueueFolders
from bridge.transports.filesystem.receiver import FilesystemReceiver
from bridge.transports.options import Options
from bridge.transports.storing import ListingTransport, Placement, by_packet
from bridge.transports.topology import Topology
from bridge.transports.wrapping import wrap

_DRAFT_LIFETIME = 3600


class FilesystemTransport(ListingTransport):
    def __init__(self, dsn: Dsn, options: Mapping[str, Any], context: TransportContext) -> None:
        if not dsn.path.strip("/"):
            raise ConfigError(
                "Name a folder: filesystem://var/queues under the project root, or "
                "filesystem:///var/lib/queues with three slashes."
            )
        self.root = context.root / unquote(dsn.path)
        parsed = Options.combine(options, dsn.query, block=options)
        super().__init__(f"filesystem://{self.root}", Topology.of(parsed, "default"))
        self.translating = Translating(self.address, (OSError,), _classify)
        self._drafts = self.root / ".drafts"
        self._fanouts = self.root / ".fanouts"
        exchange = layout.safe_name(str(self.topology.exchange))
        self._bindings = BindingFiles(self.root / ".bindings" / exchange, self._new_draft)
        self.folders_of = cache(self._folders_of)
        self.clock = FolderClock(self.root / ".clock")
        #: Where each reserved message was when it was listed.
        self._listed_at: dict[Delivery, Path] = {}

    def _folders_of(self, queue: str) -> QueueFolders:
        return QueueFolders(self.root / layout.safe_name(queue))

    def receiver(self, queue: str) -> Receiver:
        return FilesystemReceiver(self, queue)

    def count(self, queue: str) -> Counts:
        states: list[str] = [state for _, _, state in self._survey(queue)]
        return Counts(*map(states.count, ("ready", "delayed", "in progress")))

    def age_of_oldest(self, queue: str) -> float:
        now = self.clock.now()
        oldest = min((layout.due_time(name) for _, name, _ in self._survey(queue)), default=now)
        return max(now - oldest, 0) / 1e9

    def tidy(self, older_than: float) -> None:
        """Complete the fan-outs of senders that died, and delete the drafts that they left."""
        abandoned = [
            (self._fanouts / name, json.loads((self._fanouts / name).read_bytes())["queues"])
            for name in _written_before(self._fanouts, self.clock.now() / 1e9 - older_than)
        ]
        self._fan_out(abandoned)
        for name in _written_before(self._drafts, time.time() - _DRAFT_LIFETIME):
            (self._drafts / name).unlink(missing_ok=True)

    def _create(self) -> None:
        with self.translating:
            layout.make_durably(self._drafts, self._fanouts)
            for folders in map(self.folders_of, self.topology.queues):
                layout.make_durably(folders.waiting, folders.claimed)

    def _store(self, placements: Sequence[Placement]) -> None:
        queues_of = by_packet(placements)
        drafts = [self._new_draft(packet.delay) for packet in queues_of]
        with self.translating:
            try:
                contents = (
                    wrap(packet.body, packet.headers, queues=queues)
                    for packet, queues in queues_of.items()
                )
                layout.write_durably(zip(drafts, contents, strict=True))
                self._fan_out(self._commit(drafts, list(queues_of.values())))
            except OSError:
                for draft in drafts:
                    draft.unlink(missing_ok=True)
                raise

    def _commit(self, drafts: list[Path], queues: list[list[str]]) -> list[tuple[Path, list[str]]]:
        """Once a message for several queues is in .fanouts, all of them are sure to get it."""
        files, now = [], self.clock.now()
        for draft, names in zip(drafts, queues, strict=True):
            file = draft
            if len(names) > 1:
                os.utime(draft, ns=(now, now))  # `tidy` tells its age by the folder's clock.
                file = draft.rename(self._fanouts / draft.name)
            files.append((file, names))
        if any(len(names) > 1 for names in queues):
            layout.sync(self._fanouts)
        return files

    def _fan_out(self, files: list[tuple[Path, list[str]]]) -> None:
        now = self.clock.now()
        copies = [
            (file, self.folders_of(queue).folder_for(file.name, now), len(queues) > 1)
            for file, queues in files
            for queue in queues
        ]
        folders = {folder for _, folder, _ in copies}
        layout.make_durably(*folders, within=self.root)
        for file, folder, is_shared in copies:
            place = os.link if is_shared else os.rename
            with suppress(FileExistsError):
                place(file, f"{folder}/{file.name}")
        for folder in folders:
            layout.sync(folder)
        for file, queues in files:
            if len(queues) > 1:
                file.unlink(missing_ok=True)

    def _new_draft(self, delay: int = 0) -> Path:
        due_time = self.clock.unique_now() + delay * 1_000_000
        return self._drafts / f"{due_time:020}-{secrets.token_hex(6)}.0"

    def _bindings_version(self) -> object:
        with self.translating:
            return self._bindings.version()

    def _read_bindings(self) -> list[Binding]:
        with self.translating:
            return self._bindings.read()

    def _bind(self, bindings: Collection[Binding]) -> None:
        with self.translating:
            self._bindings.add(bindings)

    def _unbind(self, bindings: Collection[Binding]) -> None:
        with self.translating:
            self._bindings.remove(bindings)

    def _survey(self, queue: str) -> Iterator[tuple[Path, str, State]]:
        with self.translating:
            yield from self.folders_of(queue).survey(self.clock.now())

    def _list(self, queue: str) -> Iterator[Delivery]:
        for folder, name, state in self._survey(queue):
            with self.translating, suppress(FileNotFoundError):
                delivery = layout.read_message(queue, folder / name)
                delivery.state = state
                yield delivery

    def _remove(self, deliveries: Sequence[Delivery]) -> None:
        with self.translating:
            for delivery in deliveries:
                delivery.receipt.unlink(missing_ok=True)

    def _reserve(self, deliveries: Sequence[Delivery], seconds: float) -> Sequence[Delivery]:
        if not deliveries:
            return []
        folders, now = self.folders_of(deliveries[0].queue), self.clock.now()
        until, owner = now + round(seconds * 1e9), secrets.token_hex(8)
        ours = []
        with self.translating:
            layout.make_durably(folders.claimed, within=self.root)
            for delivery in deliveries:
                listed: Path = delivery.receipt
                if listed.parent == folders.claimed and layout.lease_end(listed.name) > now:
                    continue
                if path := folders.claim(listed, layout.unclaimed_name(listed.name), until, owner):
                    delivery.receipt = path
                    self._listed_at[delivery] = listed
                    ours.append(delivery)
        return ours

    def _unreserve(self, deliveries: Sequence[Delivery]) -> None:
        origins = {delivery: self._listed_at.pop(delivery) for delivery in deliveries}
        with self.translating:
            for delivery, listed in origins.items():
                folders = self.folders_of(delivery.queue)
                if listed.parent == folders.claimed:
                    # Its worker had died, and the next one must still know that.
                    with suppress(FileNotFoundError):
                        delivery.receipt.rename(listed)
                else:
                    folders.put_in_place(delivery.receipt, self.clock.now())
                delivery.receipt = listed


def _written_before(folder: Path, moment: float) -> Iterator[str]:
    for name in layout.names_in(folder):
        with suppress(FileNotFoundError):
            if (folder / name).stat().st_mtime < moment:
                yield name


def _classify(error: BaseException) -> type[TransportError]:
    # A folder that is missing stays so until the transport is declared again.
    lasting = (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError)
    return TransportMisconfigured if isinstance(error, lasting) else TransportError
