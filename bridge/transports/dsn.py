"""Parses DSNs as Symfony writes them. No error or repr here shows a password."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

from bridge.errors import ConfigError

_DSN = re.compile(
    r"(?P<scheme>[a-zA-Z][\w+.-]*):(?://|(?=\?))(?:(?P<credentials>[^?]*)@)?"
    r"(?P<hosts>[^/?]*)(?P<path>[^?]*)(?:\?(?P<query>.*))?"
)
_FILE_DSN = re.compile(r"(?P<scheme>sqlite|filesystem)://(?P<path>[^?]*)(?:\?(?P<query>.*))?")
_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]*))(?::(?P<port>\d{1,5}))?")
_SOCKET = re.compile(r"(?P<path>%2[fF].*?)(?::(?P<port>\d{1,5}))?")
_WITH_SOCKET_AS_HOST = ("postgres", "mysql", "mariadb", "mongodb")
_QUERY_KEY = re.compile(r"([\w.-]+)((?:\[[^\[\]]*\])*)")

_MALFORMED = (
    "The DSN is not of the form scheme://host:port/path?option=value, with any user:password@ "
    "before the host. "
    "Percent-encode any special character in the password, such as %3F for '?'."
)


@dataclass(frozen=True, repr=False)
class Dsn:
    scheme: str
    user: str | None = None
    password: str | None = None
    hosts: tuple[tuple[str, int | None], ...] = ()
    #: Still percent-encoded, so that `%2f` differs from a slash.
    path: str = ""
    query: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> "Dsn":
        match = _FILE_DSN.fullmatch(text.strip()) or _DSN.fullmatch(text.strip())
        if not match:
            raise ConfigError(_MALFORMED)
        if text.partition("?")[0].count("://") > 1:
            raise ConfigError("List several hosts in one DSN, with commas: scheme://one,two/path.")
        parts = match.groupdict()
        user, colon, password = (parts.get("credentials") or "").partition(":")
        scheme = parts["scheme"].lower()
        read_host = _host_or_socket if scheme.startswith(_WITH_SOCKET_AS_HOST) else parse_host
        return cls(
            scheme=scheme,
            user=unquote(user) or None,
            password=unquote(password) if colon else None,
            hosts=tuple(read_host(host) for host in parts.get("hosts", "").split(",") if host),
            path=parts["path"],
            query=_parse_query(parts["query"] or ""),
        )

    @property
    def segments(self) -> list[str]:
        return [unquote(segment) for segment in self.path.split("/") if segment]

    def __repr__(self) -> str:
        hosts = ",".join(join_host(host, port) for host, port in self.hosts)
        return f"{self.scheme}://{hosts}{self.path}"


def parse_host(text: str) -> tuple[str, int | None]:
    match = _HOST.fullmatch(text)
    if not match or int(match["port"] or 0) > 65535:
        raise ConfigError(_MALFORMED)
    return match["ipv6"] or match["name"] or "localhost", int(match["port"] or 0) or None


def _host_or_socket(text: str) -> tuple[str, int | None]:
    """The path of a socket stands percent-encoded in the host's place: `%2Frun%2Fpostgresql`."""
    if match := _SOCKET.fullmatch(text):
        return unquote(match["path"]), int(match["port"] or 0) or None
    return parse_host(text)


def join_host(host: str, port: int | None) -> str:
    if host.startswith("/"):
        host = quote(host, safe="")
    elif ":" in host:
        host = f"[{host}]"
    return f"{host}:{port}" if port else host


def _parse_query(query: str) -> dict[str, Any]:
    """Reads PHP's nested form: `queues[a][binding_keys][]=k`. A plus stays a plus."""
    options: dict[str, Any] = {}
    for pair in filter(None, query.split("&")):
        key, _, value = map(unquote, pair.partition("="))
        match = _QUERY_KEY.fullmatch(key)
        if not match:
            raise ConfigError(_MALFORMED)
        *parents, leaf = [match[1], *re.findall(r"\[(.*?)\]", match[2])]
        level = options
        for parent in parents:
            level = level.setdefault(parent, {})
            if not isinstance(level, dict):
                raise ConfigError(f"The DSN gives '{parent}' both a value and members. Keep one.")
        level[leaf or str(len(level))] = value
    return {key: _numbered_as_list(value) for key, value in options.items()}


def _numbered_as_list(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    members = {key: _numbered_as_list(member) for key, member in value.items()}
    numbered = list(members) == [str(index) for index in range(len(members))]
    return list(members.values()) if numbered else members
