import socket
from collections.abc import Collection

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from bridge.dashboard.api import Api
from bridge.dashboard.depths import Depths
from bridge.dashboard.guard import Guard
from bridge.errors import ConfigError
from bridge.messenger import Messenger
from bridge.transports.dsn import join_host
from bridge.worker.signals import stopping_on_signals


def serve(
    messenger: Messenger, host: str, port: int, token: str | None, names: Collection[str]
) -> None:
    """Until a signal comes. `names` are further host names by which it is reached."""
    guard, depths = Guard(host, token, names), Depths(messenger)
    page = StaticFiles(packages=[("bridge.dashboard", "static")], html=True)
    app = Starlette(
        routes=[*Api(messenger, depths).routes(), Mount("/", page)],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard)],
    )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {join_host(host, port)}: {error.strerror}. Give another --port."
        ) from None
    config = uvicorn.Config(app, log_config=None, log_level="warning", server_header=False)
    server = uvicorn.Server(config)

    def stop(_: str) -> None:
        server.should_exit = True

    # uvicorn raises the signal again once it has stopped, which would be an exit by signal.
    with listener, depths.sampling(), stopping_on_signals(stop):
        address = join_host(host, listener.getsockname()[1])
        print(f"The dashboard is at http://{address}/", flush=True)
        server.run([listener])
