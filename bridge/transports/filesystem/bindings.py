"""The bindings of an exchange: a file for each, and one that changes whenever they do."""

import hashlib
import json
import secrets
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from bridge.routing.topics import Binding
from bridge.transports.filesystem import layout


class BindingFiles:
    def __init__(self, folder: Path, new_draft: Callable[[], Path]) -> None:
        self._folder = folder
        self._version = folder / "version"
        self._new_draft = new_draft

    def version(self) -> object:
        try:
            # The folder's own time shows a binding that was deleted by hand.
            return self._version.read_bytes(), self._folder.stat().st_mtime_ns
        except FileNotFoundError:
            if not self._folder.is_dir():
                return None
        with suppress(OSError):  # Until somebody can write it, every send reads the bindings.
            self._renew_version()
        return object()

    def read(self) -> list[Binding]:
        bindings = []
        for file in self._folder.glob("*.json"):
            with suppress(FileNotFoundError):
                bindings.append(tuple(json.loads(file.read_bytes())))
        return bindings

    def add(self, bindings: Collection[Binding]) -> None:
        layout.make_durably(self._folder)
        for binding in set(bindings).difference(self.read()):
            self._replace(self._file_of(binding), json.dumps(binding))
        self._renew_version()

    def remove(self, bindings: Collection[Binding]) -> None:
        for binding in bindings:
            self._file_of(binding).unlink(missing_ok=True)
        self._renew_version()

    def _renew_version(self) -> None:
        self._replace(self._version, secrets.token_hex(8))
        layout.sync(self._folder)

    def _replace(self, file: Path, text: str) -> None:
        draft = self._new_draft()
        layout.make_durably(draft.parent)
        layout.write_durably([(draft, text.encode())])
        draft.rename(file)

    def _file_of(self, binding: Binding) -> Path:
        return self._folder / f"{hashlib.sha256(json.dumps(binding).encode()).hexdigest()}.json"
