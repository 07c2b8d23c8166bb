"""Keeps a forked child off its parent's connections and threads."""

import os
from collections.abc import Callable
from functools import partial
from typing import Literal
from weakref import WeakMethod

Moment = Literal["before", "after_in_child"]

# Python cannot unregister a hook, so there is one for each moment, and it calls these.
_methods: dict[Moment, dict[int, WeakMethod[Callable[[], object]]]] = {
    "before": {},
    "after_in_child": {},
}


def at_fork(when: Moment, method: Callable[[], object]) -> None:
    """Call a bound method around every fork, for as long as its object lives."""
    waiting = _methods[when]
    reference = WeakMethod(method, lambda dead: waiting.pop(id(dead), None))
    waiting[id(reference)] = reference


def _call_all(when: Moment) -> None:
    for reference in list(_methods[when].values()):
        if method := reference():
            method()


os.register_at_fork(
    before=partial(_call_all, "before"), after_in_child=partial(_call_all, "after_in_child")
)
