"""Keeps a forked child off its parent's connections and threads."""

import logging
import os
import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, Literal, cast, get_args

logger = logging.getLogger(__name__)

Moment = Literal["before", "after_in_parent", "after_in_child"]

# Python cannot unregister a hook, so there is one for each moment, and it calls these.
_methods: dict[Moment, dict[int, tuple[weakref.ref[Any], Callable[[Any], object]]]] = {
    moment: {} for moment in get_args(Moment)
}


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
    before=partial(_call_all, "before"),
    after_in_parent=partial(_call_all, "after_in_parent"),
    after_in_child=partial(_call_all, "after_in_child"),
)
