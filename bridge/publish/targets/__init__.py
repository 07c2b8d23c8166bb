"""Where documents are published to."""

from pathlib import Path
from pkgutil import resolve_name

from bridge.errors import ConfigError
from bridge.extras import needing_extras
from bridge.publish.targets.base import Target
from bridge.text import suggest
from bridge.transports.dsn import Dsn

_CLASSES = {
    "redis": "redis:RedisTarget",
    "rediss": "redis:RedisTarget",
    "sqlite": "sqlite:SqliteTarget",
    **{
        f"{engine}{security}": "search:SearchTarget"
        for engine in ("opensearch", "elasticsearch")
        for security in ("", "+https")
    },
}


def open_target(text: str, root: Path) -> Target:
    """Connects on first use."""
    dsn = Dsn.parse(text)
    if dsn.scheme not in _CLASSES:
        raise ConfigError(
            f"No target has the scheme '{dsn.scheme}'. {suggest(dsn.scheme, _CLASSES)}"
        )
    with needing_extras("This DSN"):
        target: Target = resolve_name(f"{__name__}.{_CLASSES[dsn.scheme]}")(dsn, root)
    return target
