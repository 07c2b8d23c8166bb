import yaml
from sqlalchemy import create_engine

from bridge import Messenger


class Catalogue:
    """A database of its own, and a configuration that publishes from it."""

    def __init__(self, rig, target):
        self.rig = rig
        self.target = target
        self.dsn = rig.broker.dsn
        name = rig.name("db").replace("-", "_")
        self._connect()
        if not self.dsn.startswith("sqlite"):
            with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as server:
                server.exec_driver_sql(f"CREATE DATABASE {name}")
            self.dsn = f"{self.dsn.rpartition('/')[0]}/{name}"
            self._connect()
        self.kind = self.engine.dialect.name
        self.resource = rig.name("product")
        self.sql("CREATE TABLE product (id INTEGER PRIMARY KEY, sku VARCHAR(40), price INTEGER)")

    @property
    def uuid_type(self):
        has_one = self.kind == "postgresql" or getattr(self.engine.dialect, "is_mariadb", False)
        return "UUID" if has_one else "CHAR(36)"

    def _connect(self):
        url = self.dsn.replace("mysql:", "mysql+pymysql:").replace(
            "postgresql:", "postgresql+psycopg:"
        )
        self.engine = create_engine(url, connect_args={"timeout": 60} if "sqlite" in url else {})
        self.rig.callback(self.engine.dispose)

    def sql(self, *statements):
        with self.engine.begin() as connection:
            for statement in statements:
                result = connection.exec_driver_sql(
                    statement, execution_options={"no_parameters": True}
                )
            return result.all() if result.returns_rows else None

    def settings(self, entities=None, product=None, resources=None, **others):
        main = {"table": "product", "target": "main", **(product or {})}
        publish = {
            "entities": entities,
            "targets": {"main": self.target},
            "resources": {self.resource: main} if resources is None else resources,
        }
        return {"messenger": {"connections": {"default": self.dsn}, "publish": publish, **others}}

    def open(self, set_up=True, **settings):
        config = self.settings(**settings)
        self.messenger = self.rig.enter_context(Messenger.from_dict(config, root=self.rig.folder))
        self.reader = self.rig.enter_context(self.messenger.publishing.reader("main"))
        if set_up:
            self.messenger.publishing.setup()
        return self.messenger

    def write(self, **settings):
        """As `open`, with a file for commands to read."""
        self.rig.config.write_text(yaml.safe_dump(self.settings(**settings)))
        return self.open(**settings)

    def drain(self):
        return self.messenger.consume(until_empty=True)

    def get(self, reference, **scope):
        return self.reader.get(self.resource, reference, **scope)

    def keys(self):
        pages = self.messenger.publishing.targets["main"].keys(self.resource, {})
        return sorted(key.partition(":")[2] for page in pages for key in page)
