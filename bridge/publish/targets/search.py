"""OpenSearch and Elasticsearch, through the REST calls that they share.

An index forgets the version of a deleted document after `index.gc_deletes`. So a delete
overwrites the document with a marker, and readers search an alias that filters those out.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import urllib3
from pydantic import Field

from bridge.errors import TransportError
from bridge.forking import at_fork
from bridge.publish.events import Sync
from bridge.publish.targets.base import Params, Target, Written
from bridge.text import shorten
from bridge.transports.drivers import Translating
from bridge.transports.dsn import Dsn, join_host
from bridge.validation import Duration, Section, merge

DELETED = "messenger_deleted"

_VERSION_BITS = 31
_PAGE = 1000


class SearchOptions(Section):
    timeout: Duration = 30
    cacert: str | None = None
    api_key: str | None = Field(default=None, pattern=r"^[!-~]+$")


class SearchTarget(Target):
    supports_mappings = False

    def __init__(self, dsn: Dsn, root: Path) -> None:
        options = SearchOptions.parse(dsn.query)
        host, port = dsn.hosts[0] if dsn.hosts else ("localhost", None)
        scheme = "https" if dsn.scheme.endswith("+https") else "http"
        self._url = f"{scheme}://{join_host(host, port or 9200)}"
        self._prefix = "".join(f"{segment}-" for segment in dsn.segments)
        self.address = repr(dsn)
        self._headers = {"Authorization": f"ApiKey {options.api_key}"} if options.api_key else {}
        if dsn.user:
            login = f"{dsn.user}:{dsn.password or ''}"
            self._headers |= urllib3.make_headers(basic_auth=login, basic_auth_encoding="utf-8")
        self._timeout, self._authority = (
            options.timeout,
            options.cacert and str(root / options.cacert),
        )
        self._translating = Translating(self.address, (urllib3.exceptions.HTTPError, ValueError))
        self._start_without_connections()
        at_fork("after_in_child", self._start_without_connections)

    def _start_without_connections(self) -> None:
        # Once more for a connection that died while idle. Every call here can be repeated.
        again = urllib3.Retry(
            1, redirect=False, allowed_methods=None, respect_retry_after_header=False
        )
        self._http = urllib3.PoolManager(
            maxsize=8, timeout=self._timeout, retries=again, ca_certs=self._authority
        )

    def write(self, message: Sync) -> Written:
        alias = self._alias(message.resource, message.params)
        lines: list[str] = []
        for entry in message.entries:
            version = message.epoch << _VERSION_BITS | entry.version
            action = {"_id": entry.key, "version": version, "version_type": "external_gte"}
            # A line break can stand only between the tokens of JSON, where a space does as well.
            document = (entry.data or json.dumps({DELETED: True})).replace("\n", " ")
            lines += (json.dumps({"index": action}), document)
        # Without require_alias, a deleted index would come back bare, and show its markers.
        path = f"{alias}/_bulk?require_alias=true&filter_path=items.*.status,items.*.error"
        reply = self._call("POST", path, "\n".join([*lines, ""]), tolerated=[413])
        if reply is None:
            return Written([], {entry.key: "it is too large" for entry in message.entries})
        written = Written([], {})
        for entry, item in zip(message.entries, reply["items"], strict=True):
            status, error = item["index"]["status"], item["index"].get("error", {})
            if status == 409:
                written.superseded.append(entry)
            elif status == 400 and error.get("type") != "index_closed_exception":
                written.rejected[entry.key] = f"{error.get('type')}: {error.get('reason')}"
            elif status == 404 and self._create_index(message.resource, message.params):
                return self.write(message)
            elif status >= 300:
                raise TransportError(f"{self.address}: {error.get('type')}: {error.get('reason')}")
        return written

    def read(self, resource: str, params: Params, keys: Sequence[str]) -> list[str | None]:
        reply = self._call("POST", f"{self._alias(resource, params)}/_mget", {"ids": list(keys)})
        for document in reply["docs"]:
            if document.get("error", {}).get("type") not in (None, "index_not_found_exception"):
                raise TransportError(f"{self.address}: {document['error'].get('reason')}")
        sources = [document.get("_source", {DELETED: True}) for document in reply["docs"]]
        return [None if source.get(DELETED) else json.dumps(source) for source in sources]

    def keys(self, resource: str, params: Params) -> Iterator[list[str]]:
        alias = self._alias(resource, params)
        if self._call("POST", f"{alias}/_refresh", tolerated=[404]) is None:
            return
        query = {"size": _PAGE, "_source": False, "sort": ["_doc"]}
        reply = self._call("POST", f"{alias}/_search?scroll=5m", query)
        while hits := reply["hits"]["hits"]:
            # Resources may share an index.
            yield [hit["_id"] for hit in hits if hit["_id"].startswith(f"{resource}:")]
            onward = {"scroll": "5m", "scroll_id": reply["_scroll_id"]}
            reply = self._call("POST", "_search/scroll", onward)
        self._call("DELETE", "_search/scroll", {"scroll_id": reply["_scroll_id"]}, tolerated=[404])

    def token(self, resource: str, params: Params) -> str:
        path = f"{self._alias(resource, params)}/_settings/index.uuid"
        if (indexes := self._call("GET", path, tolerated=[404])) is None:
            self._create_index(resource, params)
            indexes = self._call("GET", path)
        return ",".join(sorted(index["settings"]["index"]["uuid"] for index in indexes.values()))

    def close(self) -> None:
        self._http.clear()

    def _alias(self, resource: str, params: Params) -> str:
        return quote(self._prefix + str(params.get("index", resource)).lower(), safe="")

    def _create_index(self, resource: str, params: Params) -> bool:
        """False if it exists already."""
        alias = self._alias(resource, params)
        ours = {
            "mappings": {"properties": {DELETED: {"type": "boolean"}}},
            "aliases": {
                unquote(alias): {"filter": {"bool": {"must_not": {"term": {DELETED: True}}}}}
            },
        }
        theirs = {name: params[name] for name in ("mappings", "settings") if name in params}
        try:
            self._call("PUT", f"{alias}-documents", merge(theirs, ours))
        except TransportError as error:
            if "resource_already_exists" not in str(error):
                raise
            return False
        return True

    def _call(self, method: str, path: str, body: Any = None, tolerated: Sequence[int] = ()) -> Any:
        """None for a tolerated status. Text is sent as lines of JSON."""
        kind = "x-ndjson" if isinstance(body, str) else "json"
        text = body if isinstance(body, str) else body and json.dumps(body)
        headers = {**self._headers, "Content-Type": f"application/{kind}"}
        with self._translating:
            response = self._http.request(
                method, f"{self._url}/{path}", body=text and text.encode(), headers=headers
            )
            if response.status < 300:
                return response.json()
        if response.status in tolerated:
            return None
        reason = shorten(response.data.decode(errors="replace"), 500)
        raise TransportError(f"{self.address} answered {response.status}: {reason}")
