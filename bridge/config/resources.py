"""Services whose factory opens them, and closes them again at the end."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, get_args, get_origin

from bridge.errors import ConfigError
from bridge.text import qualified_name


class Resources:
    """What such factories have opened."""

    def __init__(self) -> None:
        self._opened = ExitStack()

    def open(self, made: Any) -> Any:
        """The service in what a factory returned, which is a generator or a context manager."""
        manager = contextmanager(lambda: made)() if inspect.isgenerator(made) else made
        service = manager.__enter__()
        # Not enter_context: it would throw one service's error into the next, at its `yield`.
        self._opened.callback(manager.__exit__, None, None, None)
        return service

    def close(self) -> None:
        """Close each, the newest first, and then raise if any failed."""
        self._opened.close()


def opens_resource(factory: Callable[..., Any], returns: Any) -> bool:
    """Whether it yields, or is annotated as a context manager.

    A service that merely has `__enter__`, such as a lock, must not be entered.
    """
    is_annotated = (get_origin(returns) or returns) is AbstractContextManager
    return is_annotated or inspect.isgeneratorfunction(inspect.unwrap(factory))


def yielded_type(returns: Any) -> Any:
    """`Client`, given `Iterator[Client]`, `ContextManager[Client]` or `Client` itself."""
    return next(iter(get_args(returns)), returns)


def require_usable(factory: Callable[..., Any], returns: Any, *, shared: bool) -> None:
    declared = inspect.unwrap(factory)
    if inspect.isasyncgenfunction(declared) or inspect.iscoroutinefunction(factory):
        raise ConfigError(
            f"The factory {qualified_name(factory)} is async, and services are built outside any "
            "event loop. Make it a plain function, which may return an async client."
        )
    if not shared and opens_resource(factory, returns):
        raise ConfigError(
            f"The factory {qualified_name(factory)} opens a service that must be closed, and only "
            "shared services are. Remove `shared: false`, or open it in the handler."
        )
