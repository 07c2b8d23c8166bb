"""A message together with what is known about it."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any, TypeVar

Stamp = TypeVar("Stamp")

_new = object.__new__


class Envelope:
    """An immutable message and its stamps. Any object can be a stamp."""

    # Not a frozen dataclass: several are made for each message, and those are slow to build.
    __slots__ = ("_message", "_stamps")

    def __init__(self, message: Any, stamps: Iterable[object] = ()) -> None:
        self._message = message
        self._stamps = tuple(stamps)

    # Read-only, and faster than a property that is written in Python.
    message: Any = property(attrgetter("_message"))
    stamps: tuple[object, ...] = property(attrgetter("_stamps"))  # type: ignore[assignment]

    def with_stamps(self, *stamps: object) -> "Envelope":
        stamped = _new(Envelope)  # Half the time of calling the class.
        stamped._message, stamped._stamps = self._message, self._stamps + stamps
        return stamped

    def without(self, *kinds: type) -> "Envelope":
        """A copy that lacks the stamps of these types."""
        return Envelope(self._message, [s for s in self._stamps if not isinstance(s, kinds)])

    def last(self, kind: type[Stamp]) -> Stamp | None:
        for stamp in self._stamps[::-1]:
            if isinstance(stamp, kind):
                return stamp
        return None

    def all(self, kind: type[Stamp]) -> list[Stamp]:
        return [stamp for stamp in self._stamps if isinstance(stamp, kind)]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Envelope):
            return NotImplemented
        return (self._message, self._stamps) == (other._message, other._stamps)

    def __hash__(self) -> int:
        return hash((self._message, self._stamps))

    def __repr__(self) -> str:
        return f"Envelope({self._message!r}, {list(self._stamps)!r})"


class Batch:
    """The message of the one envelope in which a batch crosses the middleware."""

    message_name = "messenger.batch"

    def __init__(self, handler_name: str, members: Iterable[Envelope]) -> None:
        self.handler_name = handler_name
        self.members = tuple(members)

    def __repr__(self) -> str:
        return f"Batch({len(self.members)} for {self.handler_name})"
