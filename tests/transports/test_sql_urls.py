"""Database URLs as managed services and other drivers spell them, and what they then do."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pymysql
import pytest
import trustme
from psycopg import IsolationLevel
from sqlalchemy import make_url, text

from bridge import ConfigError
from bridge.contrib.django.connections import dsn_of, url_of
from bridge.outbox.sessions import Sessions
from bridge.transports.dsn import Dsn
from bridge.transports.sql.database import Database
from bridge.transports.sql.endpoint import TlsMode
from tests.support.apps import on

every_connection = pytest.mark.parametrize("kind", ["queues", "handlers", "async handlers"])


def database_at(dsn):
    return Database(Dsn.parse(dsn), Path())


def first_row(dsn, kind, statement):
    database = database_at(dsn)

    async def ask_async():
        async with await Sessions(database).open_async() as session:
            return tuple((await session.execute(text(statement))).one())

    try:
        if kind == "queues":
            return tuple(database.run(statement)[0])
        if kind == "async handlers":
            return asyncio.run(ask_async())
        with Sessions(database).open() as session:
            return tuple(session.execute(text(statement)).one())
    finally:
        database.close()


def django_dsn(vendor, name="shop", **options):
    settings = {"HOST": "127.0.0.1", "PORT": "", "USER": "", "PASSWORD": "", "NAME": name}
    connection = SimpleNamespace(vendor=vendor, settings_dict=settings | {"OPTIONS": options})
    return dsn_of(url_of(connection))


@pytest.mark.parametrize(
    ("query", "for_libpq"),
    [
        ("sslmode=require&channel_binding=require", "sslmode=require&channel_binding=require"),
        ("sslmode=require&supa=base-pooler.x&pgbouncer=true&schema=public", "sslmode=require"),
        (
            "options=endpoint%3Dep-1&connect_timeout=1m",
            "options=endpoint%3Dep-1&connect_timeout=60",
        ),
        ("options=-c%20timezone%3DUTC+3", "options=-c%20timezone%3DUTC%2B3"),
        ("ssl=true", "sslmode=require"),
        ("ssl=verify-full&prepared_statement_cache_size=0", "sslmode=verify-full"),
        ("sslmode=no-verify", "sslmode=require"),
        ("sslaccept=strict&sslcert=ca.pem", "sslmode=verify-full&sslrootcert=ca.pem"),
        ("serverVersion=16&charset=utf8&connection_limit=9&pool_timeout=0", ""),
        ("host=/cloudsql/a:b:c", "host=/cloudsql/a:b:c"),
        ("unix_sock=/cloudsql/a:b:c/.s.PGSQL.5432", "host=/cloudsql/a:b:c"),
    ],
)
def test_postgresql_options_keep_their_meaning(query, for_libpq):
    url = database_at(f"postgres://me%40server:secret@/shop?{query}").url

    assert url.query == make_url(f"postgresql:///?{for_libpq}").query


@pytest.mark.parametrize(
    ("query", "mode"),
    [
        ("reconnect=true", TlsMode.PREFERRED),
        ("ssl-mode=DISABLED", TlsMode.DISABLED),
        ("ssl-mode=REQUIRED", TlsMode.REQUIRED),
        ("sslmode=require", TlsMode.REQUIRED),
        ("useSSL=true&requireSSL=true", TlsMode.REQUIRED),
        ("ssl-mode=REQUIRED&ssl-ca=ca.pem", TlsMode.VERIFY_CA),
        ("ssl_ca=ca.pem&ssl_check_hostname=false", TlsMode.VERIFY_CA),
        ("ssl_ca=ca.pem", TlsMode.VERIFY_IDENTITY),
        ("ssl_ca=ca.pem&ssl_verify_cert=true&ssl_verify_identity=true", TlsMode.VERIFY_IDENTITY),
        ("sslaccept=strict", TlsMode.VERIFY_IDENTITY),
        ('ssl={"rejectUnauthorized":true}', TlsMode.VERIFY_IDENTITY),
        ("sslMode=VERIFY_IDENTITY", TlsMode.VERIFY_IDENTITY),
    ],
)
def test_mysqls_spellings_of_tls_keep_their_meaning(query, mode):
    assert database_at(f"mysql://127.0.0.1:1/shop?{query}").pool.endpoint.tls.mode == mode


@pytest.mark.parametrize(
    ("dsn", "named"),
    [
        ("postgresql://127.0.0.1:1/shop?sslmod=require", "'sslmod'.*sslmode"),
        ("postgresql://127.0.0.1:1/shop?ssl=maybe", "'ssl' cannot be 'maybe'"),
        ("postgresql://127.0.0.1:1/shop?ssl=true&sslmode=disable", "contradict"),
        ("postgresql://127.0.0.1:1/shop?connection_limit=1", "'connection_limit' cannot be 1"),
        ("postgresql://127.0.0.1:1/shop?pgbouncer=true&schema=tenant", "search_path"),
        ("postgresql://127.0.0.1:1/shop?sslidentity=me.p12", "'sslidentity'"),
        ("mysql://127.0.0.1:1/shop?ssl-mode=DISABLED&sslaccept=strict", "disables TLS"),
        ("postgresql://127.0.0.1:1/shop?options=-c+statement_timeout%3D5000", "'options'.*%20"),
        ("mysql://127.0.0.1:1/shop?init_command=SET+wait_timeout%3D9", "'init_command'.*%20"),
        ("mysql://127.0.0.1:1/shop?compress=true", "'compress'"),
        ("mysql://127.0.0.1:1/shop?read_default_file=/missing.cnf", "/missing.cnf"),
        (django_dsn("mysql", auth_plugin="ldap"), "'auth_plugin'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(dsn, named):
    with pytest.raises(ConfigError, match=named):
        database_at(dsn)


def test_an_empty_password_differs_from_none():
    assert [Dsn.parse(f"redis://{login}@host").password for login in ("me:", "me")] == ["", None]


def test_a_seed_list_keeps_its_scheme_and_gets_no_port():
    dsn = Dsn.parse("mongodb+srv://me:p%40ss@cluster.example/?retryWrites=true")

    assert (dsn.scheme, dsn.password, dsn.hosts) == (
        "mongodb+srv",
        "p@ss",
        (("cluster.example", None),),
    )


def test_databases_behind_two_sockets_are_not_taken_for_one():
    database = database_at("postgresql://%2Fcloudsql%2Fone/shop")

    assert database.is_reached_by(make_url("postgresql:///shop?host=/cloudsql/one"))
    assert not database.is_reached_by(make_url("postgresql:///shop?host=/cloudsql/two"))


@every_connection
def test_postgresql_is_reached_through_its_socket_and_in_the_named_schema(servers, kind):
    server = servers("postgresql")
    socket = str(server.folder).replace("/", "%2F")
    dsn = f"postgresql://app@{socket}:{server.port}/postgres?schema=My%20Shop"

    statement = "SELECT inet_server_addr(), current_setting('search_path')"

    assert first_row(dsn, kind, statement) == (None, '"My Shop"')


@on("postgresql")
@every_connection
def test_djangos_role_and_server_options_reach_every_connection(broker, kind):
    options = {"assume_role": "pg_monitor", "options": "-c work_mem=7MB", "pool": True}
    dsn = f"{broker.dsn}?{django_dsn('postgresql', **options).partition('?')[2]}"

    statement = "SELECT current_user, current_setting('work_mem')"

    assert first_row(dsn, kind, statement) == ("pg_monitor", "7MB")


@on("postgresql")
def test_djangos_isolation_level_applies_to_handlers(broker):
    query = django_dsn("postgresql", isolation_level=IsolationLevel.SERIALIZABLE).partition("?")[2]

    row = first_row(f"{broker.dsn}?{query}", "handlers", "SHOW transaction_isolation")

    assert row == ("serializable",)


def test_a_django_database_that_a_service_file_names_can_be_joined():
    dsn = django_dsn("postgresql", name="", service="shop")

    assert database_at(dsn).is_reached_by(make_url(dsn))


def test_djangos_option_file_names_the_database_and_its_tls(tmp_path):
    file = tmp_path / "my.cnf"
    file.write_text("[client]\ndatabase = shop\npassword = 'a b'\nssl-ca = /ca.pem\n")
    dsn = django_dsn("mysql", name="", read_default_file=file)

    database = database_at(dsn)

    assert (database.url.database, database.url.password) == ("shop", "a b")
    assert database.pool.endpoint.tls.ca == "/ca.pem"
    assert database.is_reached_by(make_url(dsn))


@on("mysql")
@every_connection
def test_a_mysql_without_tls_is_refused_where_django_asks_for_tls(broker, kind, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    query = django_dsn("mysql", ssl={"ca": tmp_path / "ca.pem"}).partition("?")[2]

    with pytest.raises(Exception, match="requires TLS"):
        first_row(f"{broker.dsn}?{query}", kind, "SELECT 1")


@every_connection
@pytest.mark.parametrize(
    ("query", "is_encrypted"),
    [
        ("", True),
        ("ssl-mode=REQUIRED", True),
        ("ssl_ca={ca}&ssl_check_hostname=false", True),
        ("ssl-mode=DISABLED", False),
    ],
)
def test_every_mysql_connection_has_the_same_tls(servers, rig, kind, query, is_encrypted):
    server, user = servers("mysql8"), rig.name("user")
    with pymysql.connect(host="127.0.0.1", port=server.port, user="root") as admin:
        admin.query(f"CREATE USER '{user}' IDENTIFIED BY 'secret'")
        admin.query(f"GRANT ALL ON test.* TO '{user}'")
    dsn = server.dsn.replace("root@", f"{user}:secret@")
    query = query.format(ca=server.folder / "data/ca.pem")

    [cipher] = first_row(
        f"{dsn}?{query}",
        kind,
        "SELECT variable_value FROM performance_schema.session_status "
        "WHERE variable_name = 'Ssl_cipher'",
    )

    assert bool(cipher) == is_encrypted


@every_connection
@pytest.mark.parametrize("query", ["ssl_ca={own}", "ssl-mode=VERIFY_CA&ssl-ca={other}"])
def test_a_mysql_with_the_wrong_certificate_is_refused(servers, tmp_path, kind, query):
    """The certificate that MySQL makes for itself names no host."""
    server = servers("mysql8")
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    query = query.format(own=server.folder / "data/ca.pem", other=tmp_path / "ca.pem")

    with pytest.raises(Exception, match="Can't connect"):
        first_row(f"{server.dsn}?{query}", kind, "SELECT 1")


@on("mysql", "mysql8")
@every_connection
def test_every_mysql_connection_has_the_same_session_settings(broker, kind):
    query = "collation=utf8mb4_bin&sql_mode=NO_ZERO_DATE,STRICT_ALL_TABLES&init_command=SET @a=7"

    row = first_row(f"{broker.dsn}?{query}", kind, "SELECT @@collation_connection, @@sql_mode, @a")

    assert row == ("utf8mb4_bin", "STRICT_ALL_TABLES,NO_ZERO_DATE", 7)


@on("mysql")
@every_connection
def test_every_mysql_connection_keeps_the_read_timeout(broker, kind):
    with pytest.raises(Exception, match="Lost connection"):
        first_row(f"{broker.dsn}?read_timeout=300ms", kind, "SELECT SLEEP(10)")
