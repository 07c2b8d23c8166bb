"""A message together with what is known about it."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain
from operator import attrgetter
from types import FunctionType, GeneratorType, MethodType
from typing import Any, TypeVar
from uuid import UUID

from bridge.text import qualified_name, redact, shorten

Stamp = TypeVar("Stamp")

_new = object.__new__

#: The classes whose instances have passed as stamps, so that each is examined only once.
_stamp_classes: set[type] = set()

# These count by their exact class: a subclass, such as a named tuple, is a stamp of the user's own.
_COLLECTIONS = (list, tuple, set, frozenset, deque, GeneratorType, map, filter, chain)
_NUMBERS = (int, float, Decimal)
_DICTS = (dict, OrderedDict, defaultdict)
_OTHER_VALUES = (bool, bytes, UUID, FunctionType, MethodType)

_DATABASE_MODULES = (
    "sqlalchemy.engine.",
    "sqlalchemy.ext.asyncio.",
    "sqlalchemy.orm.scoping.",
    "sqlalchemy.orm.session.",
    "django.db.transaction.",
    "django.utils.connection.",
)


class Envelope:
    """An immutable message and its stamps. An object of a class of your own can be a stamp."""

    # Not a frozen dataclass: several are made for each message, and those are slow to build.
    __slots__ = ("_message", "_stamps")

    def __init__(self, message: Any, stamps: Iterable[object] = ()) -> None:
        self._message = message
        if type(stamps) is list:
            stamps = tuple(stamps)
        elif type(stamps) is not tuple:
            # A session is iterable too, and must not pass for an empty list.
            is_many = isinstance(stamps, Iterable) and not _fix_for(stamps)
            stamps = tuple(stamps) if is_many else (stamps,)
        for stamp in stamps:
            if type(stamp) not in _stamp_classes:
                stamps = tuple(_each_stamp(stamps))
                break
        self._stamps = stamps

    # Read-only, and faster than a property that is written in Python.
    message: Any = property(attrgetter("_message"))
    stamps: tuple[object, ...] = property(attrgetter("_stamps"))  # type: ignore[assignment]

    def with_stamps(self, *stamps: object) -> "Envelope":
        """A copy with these stamps too. They may come one by one, or in lists."""
        for stamp in stamps:
            if type(stamp) not in _stamp_classes:
                stamps = tuple(_each_stamp(stamps))
                break
        stamped = _new(Envelope)  # Half the time of calling the class.
        stamped._message, stamped._stamps = self._message, self._stamps + stamps
        return stamped

    def with_own_stamp(self, stamp: object) -> "Envelope":
        """A quicker `with_stamps` for the built-in middleware, whose stamps need no check."""
        stamped = _new(Envelope)
        stamped._message, stamped._stamps = self._message, self._stamps + (stamp,)  # noqa: RUF005
        return stamped

    def without(self, *kinds: type) -> "Envelope":
        """A copy that lacks the stamps of these types."""
        kept = [stamp for stamp in self._stamps if not isinstance(stamp, kinds)]
        return Envelope(self._message, tuple(kept))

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


def _each_stamp(given: Iterable[Any]) -> Iterator[object]:
    """Unpacks lists, and raises `TypeError` for a bare value, which nothing would act on."""
    for candidate in given:
        if type(candidate) in _stamp_classes:
            yield candidate
        elif type(candidate) in _COLLECTIONS:
            yield from _each_stamp(candidate)
        elif fix := _fix_for(candidate):
            raise TypeError(f"{_title(candidate)} is not a stamp. {fix}")
        else:
            _stamp_classes.add(type(candidate))
            yield candidate


def _fix_for(candidate: Any) -> str | None:
    """What to write in its place, or None if it can be a stamp."""
    if isinstance(candidate, type):
        return f"Give an instance: {candidate.__name__}(...)."
    if isinstance(candidate, timedelta):
        return "For a delay, write DelayStamp(duration)."
    if isinstance(candidate, date | time):
        return "For a delay, write DelayStamp(moment - datetime.now(moment.tzinfo))."
    if _is_session_or_connection(type(candidate)):
        return (
            "Write TransactionStamp(session), with an SQLAlchemy session or connection. Inside "
            "Django's `atomic`, no stamp is needed."
        )
    if isinstance(candidate, Envelope) or hasattr(type(candidate), "message_name"):
        return "To dispatch several messages, write dispatch_many([first, second])."
    if candidate is None:
        return "Leave it out, or give an empty list."
    if type(candidate) in _NUMBERS:
        return "For a delay, write DelayStamp(milliseconds)."
    if type(candidate) is str:
        return "Put it in one, such as TransportNamesStamp(name) or RoutingKeyStamp(key)."
    if type(candidate) in _DICTS:
        return "For headers, write HeadersStamp({...})."
    if type(candidate) in _OTHER_VALUES:
        return "Put it in a stamp from bridge.stamps, or in a class of your own."
    return None


def _is_session_or_connection(kind: type) -> bool:
    is_drivers = all(hasattr(kind, method) for method in ("cursor", "commit", "rollback"))
    paths = map(qualified_name, kind.__mro__)
    return is_drivers or any(path.startswith(_DATABASE_MODULES) for path in paths)


def _title(candidate: object) -> str:
    if isinstance(candidate, type):
        return f"The class {candidate.__name__}"
    if candidate is None or isinstance(candidate, str | int | float):
        return shorten(redact(repr(candidate)), 80)
    return f"The {type(candidate).__name__}"
