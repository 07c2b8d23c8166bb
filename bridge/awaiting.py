"""Lets the one synchronous middleware chain wait for coroutines.

Under `on_loop`, the chain runs in a greenlet on the event loop. Where it has to wait, it hands
the awaitable to the task that started it, and is resumed with the result.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

Result = TypeVar("Result")


class _Chain(greenlet):  # type: ignore[misc]
    pass


async def on_loop(function: Callable[..., Result], *args: Any) -> Result:
    """Run a function that may call `wait_for` and `off_loop`, without blocking the loop."""
    chain = _Chain(function)
    chain.gr_context = getcurrent().gr_context
    step = chain.switch(*args)
    while not chain.dead:
        try:
            value = await step
        except BaseException as error:
            step = chain.throw(error)
        else:
            step = chain.switch(value)
    return step  # type: ignore[no-any-return]


def is_on_loop() -> bool:
    return isinstance(getcurrent(), _Chain)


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
