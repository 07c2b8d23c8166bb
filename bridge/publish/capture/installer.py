"""Compares the database's triggers and tables with the configuration, and brings them in line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table, inspect
from sqlalchemy.exc import DataError, ProgrammingError
from sqlalchemy.schema import CreateIndex, CreateTable

from bridge.errors import ConfigError
from bridge.publish import mirror
from bridge.publish.capture.syntax import PREFIX, SYNTAXES
from bridge.publish.capture.triggers import Destination, TriggerWriter
from bridge.publish.settings import EntityConfig
from bridge.publish.source import reflect_source
from bridge.text import suggest
from bridge.transports.sql.database import Database


@dataclass
class Plan:
    #: What is missing or outdated, in words.
    differences: list[str] = field(default_factory=list)
    statements: list[str] = field(default_factory=list)
    #: What is allowed, and may not be meant.
    warnings: list[str] = field(default_factory=list)


class Installed(NamedTuple):
    name: str
    table: str
    quoted_table: str
    is_enabled: bool


class Installer:
    def __init__(
        self,
        database: Database,
        entities: Mapping[str, EntityConfig],
        destinations: Mapping[str, Sequence[Destination]],
        queue_tables: Sequence[Table],
        source_tables: Sequence[str],
    ) -> None:
        self._database = database
        self._entities = entities
        self._destinations = destinations
        self._source_tables = source_tables
        self._syntax = SYNTAXES[database.dialect.name]
        self._tables = [*queue_tables, *mirror.METADATA.sorted_tables, *self._syntax.tables]

    def plan(self, *, remove: bool = False) -> Plan:
        self._database.make_folder()
        return self._database.read(self._plan_removal if remove else self._plan)

    def apply(self, plan: Plan) -> None:
        def apply(connection: Connection) -> None:
            for statement in plan.statements:
                _run(connection, statement)

        self._database.write(apply)

    def _plan(self, connection: Connection) -> Plan:
        plan = Plan()
        for table in self._tables:
            if not inspect(connection).has_table(table.name, table.schema):
                plan.differences.append(f"the table {table.name} is missing")
                definitions: list[Any] = [CreateTable(table), *map(CreateIndex, table.indexes)]
                plan.statements += [str(it.compile(connection)).strip() for it in definitions]
        installed = self._installed(connection)
        for name in self._source_tables:
            reflect_source(connection, name)
        for name, config in self._entities.items():
            writer = TriggerWriter(connection, name, config, self._destinations[name])
            if statements := self._due_statements(writer, installed):
                plan.differences.append(f"the triggers of {name} are missing or outdated")
                plan.statements += statements
                _require_valid_rules(connection, writer)
            plan.warnings += _warnings(connection, writer.table, config)
        # New triggers come first: MySQL cannot swap them at once, and a gap would lose changes.
        self._add_drops(plan, installed)
        return plan

    def _plan_removal(self, connection: Connection) -> Plan:
        plan = Plan()
        self._add_drops(plan, self._installed(connection))
        return plan

    def _due_statements(self, writer: TriggerWriter, installed: dict[str, Installed]) -> list[str]:
        """Takes the table's own triggers out of `installed`, which leaves the unwanted ones."""
        drops, creations = [], []
        for trigger in writer.triggers():
            found = installed.pop(trigger.name, None)
            # A table that is renamed takes its triggers along.
            is_misplaced = found and found.table.lower() != writer.table.name.lower()
            if found and is_misplaced:
                drops += self._syntax.drop(found.name, found.quoted_table)
            if not found or is_misplaced or not found.is_enabled:
                creations += trigger.statements
        return drops + creations

    def _add_drops(self, plan: Plan, triggers: Mapping[str, Installed]) -> None:
        for table in sorted({trigger.table for trigger in triggers.values()}):
            plan.differences.append(f"{table} has triggers that are no longer wanted")
        for trigger in triggers.values():
            plan.statements += self._syntax.drop(trigger.name, trigger.quoted_table)

    def _installed(self, connection: Connection) -> dict[str, Installed]:
        triggers = map(Installed._make, connection.exec_driver_sql(self._syntax.list_triggers))
        return {trigger.name: trigger for trigger in triggers if trigger.name.startswith(PREFIX)}


def _run(connection: Connection, statement: str) -> None:
    connection.exec_driver_sql(statement, execution_options={"no_parameters": True})


def _require_valid_rules(connection: Connection, writer: TriggerWriter) -> None:
    """PostgreSQL would accept the trigger, and then fail the application's next update."""
    if connection.dialect.name == "postgresql":
        try:
            _run(connection, writer.probe())
        except (DataError, ProgrammingError) as error:
            reason = str(error.orig).splitlines()[0]
            raise ConfigError(f"A rule of {writer.table.name} does not fit: {reason}.") from None


def _warnings(connection: Connection, table: Table, config: EntityConfig) -> list[str]:
    # No error, since a column that has just been dropped is still listed.
    warnings = [
        f"{table.name} has no column '{name}' to ignore. {suggest(name, table.c.keys())}"
        for name in config.ignore
        if name not in table.c
    ]
    return warnings + (_hidden_cascades(table) if connection.dialect.name == "mysql" else [])


def _hidden_cascades(table: Table) -> list[str]:
    return [
        f"MySQL runs no trigger when {table.name}.{key.parent.name} cascades. Subscribe to the "
        "parent table's events as well, or run `messenger sync:audit --repair` after such a change."
        for key in sorted(table.foreign_keys, key=lambda key: key.parent.name)
        if {str(key.ondelete).upper(), str(key.onupdate).upper()} & {"CASCADE", "SET NULL"}
    ]
