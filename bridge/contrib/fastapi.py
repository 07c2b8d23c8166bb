"""A messenger that lives as long as a FastAPI application, and dependencies that give its buses."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Annotated, Any

from fastapi import Depends, FastAPI
from fastapi.requests import HTTPConnection

from bridge.bus import MessageBus
from bridge.errors import ConfigError
from bridge.messenger import Messenger


def messenger_lifespan(
    config: str | os.PathLike[str] = "config/messenger.yaml", *, container: Any = None
) -> Callable[[FastAPI], AbstractAsyncContextManager[None]]:
    """For `FastAPI(lifespan=...)`. A mistake in the file stops the application from starting."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        if get_messenger in app.dependency_overrides:
            yield  # A test has brought its own.
            return
        app.state.messenger = Messenger.from_yaml(config, container=container)
        try:
            yield
        finally:
            await asyncio.to_thread(app.state.messenger.close)

    return lifespan


async def get_messenger(connection: HTTPConnection) -> Messenger:
    messenger: Messenger | None = getattr(connection.app.state, "messenger", None)
    if messenger is None:
        raise ConfigError(
            "The application has no messenger. Create it as FastAPI(lifespan="
            "messenger_lifespan(FILE)), and in a test use `with TestClient(app) as client:`."
        )
    return messenger


def get_bus(name: str | None = None) -> Callable[..., Awaitable[MessageBus]]:
    """For `Annotated[MessageBus, Depends(get_bus("event.bus"))]`."""

    async def bus(messenger: Annotated[Messenger, Depends(get_messenger)]) -> MessageBus:
        return messenger.bus(name)

    return bus


#: The default bus.
Bus = Annotated[MessageBus, Depends(get_bus())]
