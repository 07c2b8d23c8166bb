"""Opens connections through each database's drivers, with the same settings sync or async."""

from pkgutil import resolve_name

from bridge.transports.sql.connectors.base import Connector, statement_timeout
from bridge.transports.sql.endpoint import Endpoint

__all__ = ["Connector", "connector_for", "statement_timeout"]

# By name, because the drivers are optional.
_CONNECTORS = {
    "mysql": f"{__name__}.mysql:MysqlConnector",
    "postgresql": f"{__name__}.postgres:PostgresConnector",
    "sqlite": f"{__name__}.sqlite:SqliteConnector",
}


def connector_for(endpoint: Endpoint) -> Connector:
    connector: Connector = resolve_name(_CONNECTORS[endpoint.dialect.name])(endpoint)
    return connector
