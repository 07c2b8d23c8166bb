"""Keeps a forked child off its parent's connections and threads."""

import functools
import logging
import os
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from types import MethodType
from typing import Any, Literal, TypeVar, cast, get_args

logger = logging.getLogger(__name__)

Value = TypeVar("Value")
Moment = Literal["before", "after_in_parent", "after_in_child"]

# Python cannot unregister a hook, so there is one for each moment, and it calls these.
_methods: dict[Moment, dict[int, tuple[weakref.ref[Any], Callable[[Any], object]]]] = {
    moment: {} for moment in get_args(Moment)
}


class cached_property(functools.cached_property[Value]):
    """Without the lock that Python 3.11 adds, which a child could inherit while it is held."""

    lock: Any = property(lambda self: nullcontext(), lambda self, lock: None)


def at_fork(when: Moment, method: Callable[[], object]) -> None:
    """Call a bound method around every fork, for as long as its object lives."""
    waiting, bound = _methods[when], cast(MethodType, method)
    # A `WeakMethod` would raise in its own callback while the interpreter exits.
    owner = weakref.ref(bound.__self__, lambda dead: waiting.pop(id(dead), None))
    waiting[id(owner)] = owner, bound.__func__


def _call_all(when: Moment) -> None:
    for reference, function in _methods[when].copy().values():
        owner = reference()
        if owner is None:
            continue
        try:
            function(owner)
        except Exception:
            # The others must still run, or a child would share their connections.
            logger.exception("%s failed at a fork", function.__qualname__)


os.register_at_fork(
    before=functools.partial(_call_all, "before"),
    after_in_parent=functools.partial(_call_all, "after_in_parent"),
    after_in_child=functools.partial(_call_all, "after_in_child"),
)
