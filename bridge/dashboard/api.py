"""What the page asks for, and what its buttons do."""

import json
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from bridge.dashboard.depths import Depths
from bridge.errors import BridgeError, ConfigError
from bridge.inspection.survey import Survey
from bridge.messenger import Messenger
from bridge.text import shorten
from bridge.validation import Section
from bridge.worker.failures import Selection

_LISTED = 100
_MAX_BODY_SHOWN = 20_000


class Filter(Section):
    id: str = ""
    transport: str = ""
    name: str = ""
    error: str = ""
    #: Without an id, this must say that all which match are meant.
    all: bool = False


class Api:
    def __init__(self, messenger: Messenger, depths: Depths) -> None:
        self._messenger = messenger
        self._depths = depths
        # On brokers that list by taking, two listings at once would each see a part.
        self._browsing = threading.Lock()

    def routes(self) -> list[Route]:
        return [
            _route("GET", "/api/topology", self._topology),
            _route("GET", "/api/queues", lambda _: self._depths.report()),
            _route("POST", "/api/failed", self._failed),
            _route("POST", "/api/failed/retry", lambda it: self._act("retry", it)),
            _route("POST", "/api/failed/remove", lambda it: self._act("remove", it)),
        ]

    def _topology(self, _: Filter) -> Any:
        messenger = self._messenger
        return {"project": messenger.settings.root.name, **Survey(messenger).sections()}

    def _failed(self, given: Filter) -> Any:
        classes, messages = self._messenger.catalog.classes, []
        with self._browsing, closing(self._messenger.failures.find(self._select(given))) as found:
            for message in islice(found, _LISTED):
                described = message.as_dict(classes)
                messages.append(described | {"body": shorten(described["body"], _MAX_BODY_SHOWN)})
            return {"messages": messages, "has_more": next(found, None) is not None}

    def _act(self, verb: str, given: Filter) -> Any:
        if not given.id and not given.all:
            raise ConfigError("Give an id, or set `all` to true.")
        with self._browsing:
            outcomes = getattr(self._messenger.failures, verb)(self._select(given))
            problems = Counter(problem for _, problem in outcomes)
        return {"done": problems.pop(None, 0), "kept": problems}

    def _select(self, given: Filter) -> Selection:
        ids = [given.id] if given.id else []
        return self._messenger.failures.select(
            ids, given.transport or None, given.name, given.error
        )


def _route(method: str, path: str, answer: Callable[[Filter], Any]) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            given = Filter.parse(await request.json() if method == "POST" else {})
            status, content = 200, await run_in_threadpool(answer, given)
        except (ConfigError, ValueError, RecursionError) as error:
            status, content = 400, {"error": str(error)}
        except BridgeError as error:
            status, content = 502, {"error": str(error)}
        # In ASCII, since a message may hold half a surrogate pair.
        return Response(json.dumps(content, default=str), status, media_type="application/json")

    return Route(path, endpoint, methods=[method])
