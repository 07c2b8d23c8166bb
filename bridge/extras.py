"""Turns a missing optional package into the name of the extra that brings it."""

from collections.abc import Iterator
from contextlib import contextmanager

from bridge.errors import ConfigError

_EXTRAS = {
    "aiomysql": "mysql",
    "greenstalk": "beanstalkd",
    "opentelemetry": "otel",
    "prometheus_client": "prometheus",
    "psycopg": "postgres",
    "pymongo": "mongodb",
    "pymysql": "mysql",
    "starlette": "dashboard",
    "urllib3": "search",
    "uvicorn": "dashboard",
}


@contextmanager
def needing_extras(subject: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        extra = _EXTRAS.get(package)
        wanted = f"messenger-bridge with its [{extra}] extra" if extra else "it"
        raise ConfigError(f"{subject} needs the package {package}. Install {wanted}.") from error
