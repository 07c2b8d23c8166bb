"""Lets the one synchronous middleware chain wait for coroutines.

Under `on_loop`, the chain runs in a greenlet on the event loop. Where it has to wait, it hands
the awaitable to the task that started it, and is resumed with the result.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

Result = TypeVar("Result")

_MAX_IDLE_CHAINS = 1000


class _Chain(greenlet):  # type: ignore[misc]
    """Runs one function after another. A new greenlet maps memory, which costs more than a send."""

    def run(self, function: Callable[..., Any] | None, args: Any) -> None:
        while function:
            outcome = _Finished([function(*args)])
            # Nothing of the last message may be kept alive while this waits for the next.
            function = args = None
            function, args = self.parent.switch(outcome)


class _Finished(list[Any]):
    pass


class _Idle(threading.local):
    def __init__(self) -> None:
        self.chains: list[_Chain] = []


_idle = _Idle()


async def on_loop(function: Callable[..., Result], *args: Any) -> Result:
    """Run a function that may call `wait_for` and `off_loop`, without blocking the loop."""
    idle, current = _idle.chains, getcurrent()
    chain = idle.pop() if idle else _Chain()
    chain.parent, chain.gr_context = current, current.gr_context
    step = chain.switch(function, args)
    while type(step) is not _Finished:
        try:
            value = await step
        except BaseException as error:
            step = chain.throw(error)
        else:
            step = chain.switch(value)
    if len(idle) < _MAX_IDLE_CHAINS:
        chain.gr_context = None
        idle.append(chain)
    return step.pop()  # type: ignore[no-any-return]


def is_on_loop() -> bool:
    return type(getcurrent()) is _Chain


def wait_for(awaitable: Awaitable[Result]) -> Result:
    """Await from synchronous code. Only under `on_loop`."""
    return getcurrent().parent.switch(awaitable)  # type: ignore[no-any-return]


def run_coroutine(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Await on the caller's loop under `on_loop`, and otherwise block on a loop of its own."""
    if is_on_loop():
        return wait_for(coroutine)
    if asyncio._get_running_loop() is None:
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(copy_context().run, asyncio.run, coroutine).result()


def off_loop(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call a blocking function: in a thread under `on_loop`, and otherwise directly."""
    if is_on_loop():
        return wait_for(asyncio.to_thread(function, *args, **kwargs))
    return function(*args, **kwargs)
