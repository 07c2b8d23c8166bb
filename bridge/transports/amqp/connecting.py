"""From a DSN to an open connection, on the first host that answers."""

import socket
import ssl
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import kombu
from amqp.exceptions import AccessRefused, AMQPError, NotAllowed

from bridge.errors import ConfigError
from bridge.transports.dsn import Dsn, join_host
from bridge.transports.fork_gate import between_forks
from bridge.transports.options import AmqpOptions


class Connector:
    def __init__(self, dsn: Dsn, options: AmqpOptions, root: Path) -> None:
        self._dsn = dsn
        self._options = options
        self._tls = _tls_settings(options, root) if dsn.scheme == "amqps" else None
        default_port = options.port or (5671 if self._tls else 5672)
        hosts = dsn.hosts or ((options.host or "localhost", None),)
        self._hosts = [(host, port or default_port) for host, port in hosts]
        self._preferred = 0
        self._vhost = options.vhost or next(iter(dsn.segments), "/")
        places = ",".join(join_host(*host) for host in self._hosts)
        self.address = f"{dsn.scheme}://{places}/{self._vhost.replace('/', '%2f')}"

    def connect(self, heartbeat: int, deadline: float) -> kombu.Connection:
        first, count = self._preferred, len(self._hosts)
        for tried in range(count):
            index = (first + tried) % count
            fair_share = max((deadline - time.monotonic()) / (count - tried), 0.1)
            timeout = min(self._options.connect_timeout or fair_share, fair_share)
            try:
                connection = self._open(*self._hosts[index], heartbeat, timeout)
            except (AccessRefused, NotAllowed):
                raise
            except (OSError, AMQPError):
                if tried == count - 1:
                    raise
            else:
                self._preferred = index
                break
        return connection

    def _open(self, host: str, port: int, heartbeat: int, timeout: float) -> kombu.Connection:
        options = self._options
        # py-amqp gives up on a peer after one second without a TCP acknowledgement.
        patience = getattr(socket, "TCP_USER_TIMEOUT", None)
        settings: dict[str, Any] = {
            "host": join_host(host, port),
            "frame_max": options.frame_max,
            "socket_settings": {patience: 60_000} if patience else None,
            "client_properties": {"connection_name": options.connection_name or "messenger"},
        }
        connection = kombu.Connection(
            transport="pyamqp",
            userid=options.login or options.user or self._dsn.user,
            password=options.password or self._dsn.password,
            virtual_host=self._vhost,
            login_method="EXTERNAL" if options.sasl_method in (1, "1", "external") else "PLAIN",
            # Without the name, the certificate's chain is checked but not its host.
            ssl=self._tls and {**self._tls, "server_hostname": host if options.verify else None},
            heartbeat=heartbeat,
            connect_timeout=timeout,
            transport_options=settings,
        )
        with between_forks() if self._tls else nullcontext():
            return connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)


def _tls_settings(options: AmqpOptions, root: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {"cert_reqs": ssl.CERT_REQUIRED if options.verify else ssl.CERT_NONE}
    for option, argument in (("cacert", "ca_certs"), ("cert", "certfile"), ("key", "keyfile")):
        if name := getattr(options, option):
            if not (root / name).is_file():
                raise ConfigError(f"There is no file {root / name}.", path=("options", option))
            settings[argument] = str(root / name)
    return settings
