"""Sending to, counting and listing queues in a folder."""

import hashlib
import json
import os
import secrets
import threading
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
        self._binding_files = (
            self.root / ".bindings" / layout.safe_name(str(self.topology.exchange))
        )
        self.folders_of = cache(self._folders_of)
        self._last_time = 0
        self._clock_lock = threading.Lock()

    def _folders_of(self, queue: str) -> tuple[Path, Path]:
        folder = self.root / layout.safe_name(queue)
        return folder / "waiting", folder / "claimed"

    def receiver(self, queue: str) -> Receiver:
        return FilesystemReceiver(self, queue)

    def count(self, queue: str) -> Counts:
        states: list[str] = [state for _, _, state in self._survey(queue)]
        return Counts(*map(states.count, ("ready", "delayed", "in progress")))

    def age_of_oldest(self, queue: str) -> float:
        now = time.time_ns()
        return (now - min([now, *(layout.due_time(it) for _, it, _ in self._survey(queue))])) / 1e9

    def tidy(self, older_than: float) -> None:
        """Complete the fan-outs of senders that died, and delete the drafts that they left."""
        abandoned = [
            (self._fanouts / name, json.loads((self._fanouts / name).read_bytes())["queues"])
            for name in _older(self._fanouts, older_than)
        ]
        self._fan_out(abandoned)
        for name in _older(self._drafts, _DRAFT_LIFETIME):
            (self._drafts / name).unlink(missing_ok=True)

    def _create(self) -> None:
        with self.translating:
            queues = [folder for queue in self.topology.queues for folder in self.folders_of(queue)]
            for folder in (self._drafts, self._fanouts, *queues):
                layout.make_durably(folder)

    def _store(self, placements: Sequence[Placement]) -> None:
        queues_of = by_packet(placements)
        drafts = [self._drafts / self._new_name(packet.delay) for packet in queues_of]
        with self.translating:
            try:
                contents = (wrap(it.body, it.headers, queues=queues_of[it]) for it in queues_of)
                layout.write_durably(zip(drafts, contents, strict=True))
                self._fan_out(self._commit(drafts, list(queues_of.values())))
            except OSError:
                for draft in drafts:
                    draft.unlink(missing_ok=True)
                raise

    def _commit(self, drafts: list[Path], queues: list[list[str]]) -> list[tuple[Path, list[str]]]:
        """Once a message for several queues is in .fanouts, all of them are sure to get it."""
        files = [
            (draft.rename(self._fanouts / draft.name) if len(names) > 1 else draft, names)
            for draft, names in zip(drafts, queues, strict=True)
        ]
        if any(len(names) > 1 for names in queues):
            layout.sync(self._fanouts)
        return files

    def _fan_out(self, files: list[tuple[Path, list[str]]]) -> None:
        folders = {queue: self.folders_of(queue)[0] for _, queues in files for queue in queues}
        for folder in folders.values():
            layout.make_durably(folder)
        for file, queues in files:
            place = os.link if len(queues) > 1 else os.rename
            for queue in queues:
                with suppress(FileExistsError):
                    place(file, f"{folders[queue]}/{file.name}")
        for folder in folders.values():
            layout.sync(folder)
        for file, queues in files:
            if len(queues) > 1:
                file.unlink(missing_ok=True)

    def _new_name(self, delay: int) -> str:
        with self._clock_lock:
            self._last_time = max(time.time_ns(), self._last_time + 1)
            return f"{self._last_time + delay * 1_000_000:020}-{secrets.token_hex(6)}.0"

    def _bindings_version(self) -> object:
        with self.translating, suppress(FileNotFoundError):
            return (self._binding_files / "version").read_bytes()
        return None

    def _read_bindings(self) -> list[Binding]:
        bindings = []
        with self.translating:
            for file in self._binding_files.glob("*.json"):
                with suppress(FileNotFoundError):
                    bindings.append(tuple(json.loads(file.read_bytes())))
        return bindings

    def _bind(self, bindings: Collection[Binding]) -> None:
        with self.translating:
            layout.make_durably(self._binding_files)
            for binding in set(bindings).difference(self._read_bindings()):
                self._replace(self._binding_file(binding), json.dumps(binding))
            self._renew_version()

    def _unbind(self, bindings: Collection[Binding]) -> None:
        with self.translating:
            for binding in bindings:
                self._binding_file(binding).unlink(missing_ok=True)
            self._renew_version()

    def _renew_version(self) -> None:
        self._replace(self._binding_files / "version", secrets.token_hex(8))
        layout.sync(self._binding_files)

    def _replace(self, file: Path, text: str) -> None:
        draft = self._drafts / self._new_name(0)
        layout.write_durably([(draft, text.encode())])
        draft.rename(file)

    def _binding_file(self, binding: Binding) -> Path:
        return (
            self._binding_files / f"{hashlib.sha256(json.dumps(binding).encode()).hexdigest()}.json"
        )

    def _survey(self, queue: str) -> Iterator[tuple[Path, str, State]]:
        (waiting, claimed), now = self.folders_of(queue), time.time_ns()
        with self.translating:
            for name in layout.names_in(claimed):
                yield claimed, name, "in progress" if layout.lease_end(name) > now else "ready"
            for name in layout.names_in(waiting):
                yield waiting, name, "delayed" if layout.due_time(name) > now else "ready"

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


def _older(folder: Path, seconds: float) -> Iterator[str]:
    for name in layout.names_in(folder):
        with suppress(FileNotFoundError):
            if (folder / name).stat().st_mtime < time.time() - seconds:
                yield name


def _classify(error: BaseException) -> type[TransportError]:
    is_lasting = isinstance(error, PermissionError | NotADirectoryError | FileExistsError)
    return TransportMisconfigured if is_lasting else TransportError
