from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bridge.publish.events import Entry, Sync

Params = Mapping[str, Any]


class Written(NamedTuple):
    #: Entries for which the target holds something newer.
    superseded: list[Entry]
    #: Keys that it will never take as they are, with its reasons.
    rejected: dict[str, str]


class Target(ABC):
    """Every method raises `TransportError` while the target is down."""

    address: str
    supports_mappings = True

    @abstractmethod
    def write(self, message: Sync) -> Written:
        """Apply each entry, unless the target has seen a higher (epoch, version) of its key.

        An equal one is applied, so that a repair works. A delete is remembered for ever.
        """

    @abstractmethod
    def read(self, resource: str, params: Params, keys: Sequence[str]) -> list[str | None]:
        """The JSON under each key, or None."""

    @abstractmethod
    def keys(self, resource: str, params: Params) -> Iterator[list[str]]:
        """Pages of the resource's live keys."""

    @abstractmethod
    def token(self, resource: str, params: Params) -> str:
        """A value that stays the same until the target loses its data."""

    @abstractmethod
    def close(self) -> None: ...
