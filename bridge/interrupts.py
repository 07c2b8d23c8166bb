"""Keeps Ctrl-C and SIGTERM from falling between a copy and the removal of its original."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal takes effect when the block has ended. A second one does at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = {number: signal.getsignal(number) for number in _SIGNALS}
    received: list[int] = []

    def let_through() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if received:
            signal.raise_signal(received.pop())

    def hold(number: int, _: object) -> None:
        if received:
            let_through()
        else:
            received.append(number)

    for number in _SIGNALS:
        signal.signal(number, hold)
    try:
        yield
    finally:
        let_through()


def unwind_on_sigterm() -> None:
    """For a command that holds messages: by default, SIGTERM would skip giving them back."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
