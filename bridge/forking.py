"""Keeps a forked child off its parent's connections and threads."""

import os
from collections.abc import Callable
from typing import Literal
from weakref import WeakMethod


def at_fork(when: Literal["before", "after_in_child"], method: Callable[[], object]) -> None:
    """Call a bound method around every fork, for as long as its object lives."""
    reference = WeakMethod(method)

    def call() -> None:
        if alive := reference():
            alive()

    os.register_at_fork(**{when: call})
