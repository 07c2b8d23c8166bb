"""Keeps other sites, and visitors without the token, away from the dashboard."""

import hmac
from collections.abc import Awaitable, Callable, Collection
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from bridge.errors import ConfigError

_SHORTEST_TOKEN = 16
_MAX_BODY_BYTES = 64 * 1024
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    def __init__(self, host: str, token: str | None, names: Collection[str]) -> None:
        if not token and not _is_loopback(host):
            raise ConfigError(
                f"Others can reach '{host}', and the dashboard shows and deletes messages. Set "
                "MESSENGER_DASHBOARD_TOKEN to a long random text, or leave out --host."
            )
        if not token and names:
            raise ConfigError("--allow-host lets others in. Set MESSENGER_DASHBOARD_TOKEN too.")
        if token and (len(token) < _SHORTEST_TOKEN or not token.isascii() or " " in token):
            raise ConfigError(
                f"The token needs {_SHORTEST_TOKEN} ASCII characters or more, without spaces. "
                "`openssl rand -hex 16` makes one."
            )
        self._token = token
        self._names = {name.lower() for name in ("localhost", host, *names)}

    async def __call__(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        response = self._refusal(request) or await call_next(request)
        response.headers.update(_HEADERS)
        return response

    def _refusal(self, request: Request) -> Response | None:
        headers = request.headers
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_ours(host):
            return _refuse(403, "This host name is not known. Add it with --allow-host.")
        if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
            return _refuse(403, "The request comes from another site.")
        if not request.scope["path"].startswith("/api/"):
            return None
        # Even a listing moves messages on some brokers, so another site must not cause one.
        if headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
            return _refuse(403, "The request comes from another site.")
        given = headers.get("authorization", "").encode()
        if self._token and not hmac.compare_digest(given, f"Bearer {self._token}".encode()):
            return _refuse(401, "The token is missing or wrong.")
        if request.method == "POST":
            if not headers.get("content-type", "").startswith("application/json"):
                return _refuse(415, "Send application/json.")
            length = headers.get("content-length", "")
            if not length.isdecimal() or int(length) > _MAX_BODY_BYTES:
                return _refuse(413, "Send at most 64 KiB, with a Content-Length.")
        return None

    def _is_ours(self, host: str) -> bool:
        """Any site can point a name of its own at us, but none can claim our address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name not in self._names:
                return ip_address(name).is_loopback or bool(self._token)
        except ValueError:
            return False
        return True


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _refuse(status: int, reason: str) -> Response:
    return JSONResponse({"error": reason}, status)
