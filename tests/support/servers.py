"""Throwaway servers on loopback, for the tests and the benchmarks."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

INSTALL_SCRIPT = "scripts/install-servers.sh"
CONDA_PREFIX = Path(os.environ.get("MESSENGER_SERVERS", "/opt/messenger-servers"))


class NotInstalled(Exception):
    pass


def free_port():
    """From below the range of outgoing ports, so that no client takes it during a restart."""
    while True:
        port = 15000 + int.from_bytes(os.urandom(2)) % 15000
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def program(*candidates):
    for candidate in candidates:
        if found := shutil.which(candidate):
            return found
    raise NotInstalled(f"{Path(candidates[0]).name} is not installed: run {INSTALL_SCRIPT}")


def _has_stopped(process):
    """A signal takes effect in each thread only when that is next scheduled."""
    states = (it.read_text() for it in Path(f"/proc/{process.pid}/task").glob("*/stat"))
    with suppress(OSError):
        return all(state.rpartition(") ")[2][0] in "TZ" for state in states)
    return False


class Server:
    stop_signal = signal.SIGTERM
    user = None

    def __init__(self):
        self.port = free_port()
        self.process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="messenger-server-"))
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def prepare(self):
        pass

    def environment(self):
        return {}

    def is_up(self):
        socket.create_connection(("127.0.0.1", self.port), timeout=1).close()
        return True

    def spawn(self, command):
        with (self.folder / "output.log").open("ab") as log:
            return subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=os.environ | self.environment(),
                user=self.user,
            )

    def start(self):
        self.process = self.spawn(self.command())
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(Exception):
                if self.is_up():
                    return
            time.sleep(0.1)
        raise RuntimeError((self.folder / "output.log").read_text(errors="replace")[-3000:])

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait(90)

    def restart(self):
        self.stop()
        self.start()

    def signal_all(self, number):
        """Signal the process that we started, and its descendants."""
        if self.process and self.process.poll() is None:
            root = psutil.Process(self.process.pid)
            for process in [*root.children(recursive=True), root]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
                    while number == signal.SIGSTOP and not _has_stopped(process):
                        time.sleep(0.01)

    def kill(self):
        self.signal_all(signal.SIGKILL)
        if self.process:
            self.process.wait()


class RabbitMq(Server):
    """Debian's RabbitMQ 3.10. It also listens for TLS, with a certificate for `localhost`."""

    script = "/usr/lib/rabbitmq/bin/rabbitmq-server"
    programs = "/usr/bin"
    epmd = None

    def __init__(self, name="test", cluster_of=None):
        super().__init__()
        self.name = f"{name}@localhost"
        self.seed = cluster_of or self

    @property
    def dsn(self):
        return f"amqp://guest:guest@127.0.0.1:{self.port}"

    def prepare(self):
        import trustme

        program(self.script)
        self.tls_port, self.dist_port, self.epmd_port = free_port(), free_port(), free_port()
        authority = trustme.CA()
        self.authority = self.folder / "ca.pem"
        authority.cert_pem.write_to_path(self.authority)
        certificate = authority.issue_cert("localhost")
        certificate.cert_chain_pems[0].write_to_path(self.folder / "cert.pem")
        certificate.private_key_pem.write_to_path(self.folder / "key.pem")
        (self.folder / "plugins").write_text("[].")
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            f"listeners.ssl.1 = 127.0.0.1:{self.tls_port}\n"
            f"ssl_options.certfile = {self.folder}/cert.pem\n"
            f"ssl_options.keyfile = {self.folder}/key.pem\n"
            "ssl_options.verify = verify_none\n"
            "distribution.listener.interface = 127.0.0.1\n"
        )
        if self.seed is self:
            self.epmd = self.spawn([f"{self.programs}/epmd", "-address", "127.0.0.1"])
        else:
            with (self.folder / "rabbitmq.conf").open("a") as config:
                config.write("cluster_formation.peer_discovery_backend = classic_config\n")
                config.write(f"cluster_formation.classic_config.nodes.1 = {self.seed.name}\n")
                config.write(f"cluster_formation.classic_config.nodes.2 = {self.name}\n")

    def environment(self):
        return {
            "HOME": str(self.seed.folder),
            "PATH": f"{self.programs}:{os.environ['PATH']}",
            "ERL_EPMD_PORT": str(self.seed.epmd_port),
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(self.dist_port),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
        }

    def command(self):
        return [self.script]

    def is_up(self):
        socket.create_connection(("127.0.0.1", self.tls_port), timeout=1).close()
        with self.connect():
            return True

    def connect(self):
        import amqp

        return amqp.Connection(f"127.0.0.1:{self.port}", connect_timeout=5)

    def control(self, *arguments):
        command = [Path(self.script).with_name("rabbitmqctl"), *arguments]
        environment = os.environ | self.environment()
        return subprocess.check_output(command, env=environment, text=True, timeout=60)

    def __exit__(self, *exception):
        super().__exit__()
        if self.epmd:
            self.epmd.kill()
            self.epmd.wait()


class RabbitMq4(RabbitMq):
    script = str(CONDA_PREFIX / "rabbitmq4/lib/rabbitmq/sbin/rabbitmq-server")
    programs = str(CONDA_PREFIX / "rabbitmq4/bin")


class Redis(Server):
    server = "redis-server"

    def __init__(self, *arguments):
        super().__init__()
        self.arguments = arguments

    @property
    def dsn(self):
        return f"redis://127.0.0.1:{self.port}"

    def command(self):
        settings = ["--bind", "127.0.0.1", "--port", self.port, "--appendonly", "yes"]
        return [program(self.server), *settings, "--save", "", *self.arguments]

    def connect(self):
        import redis

        return redis.Redis("127.0.0.1", self.port, retry=None)

    def is_up(self):
        with socket.create_connection(("127.0.0.1", self.port), timeout=1) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(100).startswith((b"+PONG", b"-NOAUTH"))


class Valkey(Redis):
    server = CONDA_PREFIX / "valkey/bin/valkey-server"


class Sentinel(Redis):
    def __init__(self, primary):
        super().__init__()
        self.primary = primary

    def prepare(self):
        (self.folder / "sentinel.conf").write_text(
            f"bind 127.0.0.1\nport {self.port}\n"
            f"sentinel monitor main 127.0.0.1 {self.primary.port} 1\n"
            "sentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 3000\n"
        )

    def command(self):
        return [program("redis-server"), self.folder / "sentinel.conf", "--sentinel"]


class Postgres(Server):
    stop_signal = signal.SIGINT
    user = "postgres" if os.geteuid() == 0 else None

    @property
    def dsn(self):
        return f"postgresql://app@127.0.0.1:{self.port}/postgres"

    def prepare(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        initdb = program("initdb", *debian)
        self.programs = Path(initdb).resolve().parent
        if self.user:
            shutil.chown(self.folder, self.user)
        self.spawn([initdb, "-A", "trust", "-U", "app", "-E", "UTF8", "-N", "data"]).wait()

    def command(self):
        # A zone far from UTC, so that any use of local time shows.
        listening = ["-h", "127.0.0.1", "-p", self.port, "-k", self.folder]
        return [self.programs / "postgres", "-D", "data", *listening, "-c", "timezone=Asia/Tokyo"]

    def is_up(self):
        import psycopg

        psycopg.connect(self.dsn).close()
        return True


class PgBouncer(Server):
    """Lends a connection for one transaction at a time, to a PostgreSQL of its own."""

    user = Postgres.user
    dsn = Postgres.dsn
    is_up = Postgres.is_up
    postgres = None

    def prepare(self):
        program("pgbouncer", "/usr/sbin/pgbouncer")
        self.postgres = Postgres().__enter__()
        (self.folder / "users").write_text('"app" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = trust\nauth_file = users\npool_mode = transaction\n"
            # Many tests have a database of their own, and so a pool of their own.
            "server_idle_timeout = 3\n"
        )
        if self.user:
            shutil.chown(self.folder, self.user)

    def command(self):
        return [program("pgbouncer", "/usr/sbin/pgbouncer"), "pgbouncer.ini"]

    def __exit__(self, *exception):
        super().__exit__()
        if self.postgres:
            self.postgres.__exit__()


class MariaDb(Server):
    programs = ("mariadbd", "/usr/sbin/mariadbd")

    @property
    def dsn(self):
        return f"mysql://root@127.0.0.1:{self.port}/test"

    @property
    def settings(self):
        as_root = ["--user=root"] if os.geteuid() == 0 else []
        return [
            "--no-defaults",
            f"--datadir={self.folder}/data",
            f"--tmpdir={self.folder}",
            *as_root,
        ]

    def prepare(self):
        install = program("mariadb-install-db")
        self.spawn([install, *self.settings, "--auth-root-authentication-method=normal"]).wait()

    def command(self):
        return [
            program(*self.programs),
            *self.settings,
            *("--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.folder}/socket"),
            "--default-time-zone=+09:00",
            "--character-set-server=utf8mb4",
        ]

    def is_up(self):
        import pymysql

        pymysql.connect(host="127.0.0.1", port=self.port, user="root").close()
        return True


class MySql8(MariaDb):
    """Oracle's MySQL. Its binary log is on, and logins use caching_sha2_password."""

    programs = (CONDA_PREFIX / "mysql8/bin/mysqld",)

    def prepare(self):
        self.spawn([program(*self.programs), *self.settings, "--initialize-insecure"]).wait()

    def command(self):
        return [*super().command(), "--mysqlx=OFF"]

    def is_up(self):
        import pymysql

        with pymysql.connect(host="127.0.0.1", port=self.port, user="root") as connection:
            connection.query("CREATE DATABASE IF NOT EXISTS test")
        return True


class MongoDb(Server):
    @property
    def dsn(self):
        return f"mongodb://127.0.0.1:{self.port}/test"

    def command(self):
        mongod = program(CONDA_PREFIX / "mongodb/bin/mongod", "mongod")
        listening = ["--bind_ip", "127.0.0.1", "--port", self.port, "--nounixsocket"]
        return [mongod, *listening, "--dbpath", self.folder]


class Beanstalkd(Server):
    def __init__(self, max_job_bytes=8_000_000):
        super().__init__()
        self.max_job_bytes = max_job_bytes

    @property
    def dsn(self):
        return f"beanstalkd://127.0.0.1:{self.port}"

    def command(self):
        listening = ["-l", "127.0.0.1", "-p", self.port]
        return [program("beanstalkd"), *listening, "-b", self.folder, "-z", self.max_job_bytes]


class OpenSearch(Server):
    user = "nobody" if os.geteuid() == 0 else None
    home = CONDA_PREFIX / "opensearch/libexec/opensearch"

    @property
    def dsn(self):
        return f"opensearch://127.0.0.1:{self.port}"

    def prepare(self):
        program(self.home / "bin/opensearch")
        config = self.folder / "config"
        config.mkdir()
        (config / "log4j2.properties").write_text(
            (self.home / "config/log4j2.properties").read_text()
        )
        options = (self.home / "config/jvm.options").read_text().splitlines()
        (config / "jvm.options").write_text("\n".join(it for it in options if "logs/" not in it))
        (config / "opensearch.yml").write_text(
            f"network.host: 127.0.0.1\nhttp.port: {self.port}\ntransport.port: {free_port()}\n"
            f"path.data: {self.folder}/data\npath.logs: {self.folder}/logs\n"
            "discovery.type: single-node\n"
            "cluster.routing.allocation.disk.threshold_enabled: false\n"
        )
        for folder in (self.folder, config) if self.user else ():
            shutil.chown(folder, self.user)

    def environment(self):
        return {
            "OPENSEARCH_JAVA_HOME": str(CONDA_PREFIX / "opensearch/lib/jvm"),
            "OPENSEARCH_JAVA_OPTS": "-Xms512m -Xmx512m -XX:TieredStopAtLevel=1",
            "OPENSEARCH_PATH_CONF": str(self.folder / "config"),
            "OPENSEARCH_TMPDIR": str(self.folder),
        }

    def command(self):
        return [self.home / "bin/opensearch"]

    def call(self, method, path, body=None):
        import urllib3

        url = f"http://127.0.0.1:{self.port}/{path}"
        return urllib3.request(method, url, json=body, retries=False, timeout=30).json()

    def is_up(self):
        return self.call("GET", "_cluster/health")["status"] != "red"


SERVERS = {
    "rabbitmq": RabbitMq,
    "rabbitmq4": RabbitMq4,
    "redis": Redis,
    "postgresql": Postgres,
    "mysql": MariaDb,
    "mongodb": MongoDb,
    "beanstalkd": Beanstalkd,
}
#: What users run in place of one of those. They get the tests on which the difference bears.
ALTERNATIVES = {"valkey": Valkey, "pgbouncer": PgBouncer, "mysql8": MySql8}
