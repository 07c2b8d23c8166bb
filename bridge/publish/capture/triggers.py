"""Writes the triggers of one table."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Column, Connection, Table
from sqlalchemy.dialects import mysql

from bridge import headers
from bridge.errors import ConfigError
from bridge.publish.capture.rules import update_conditions
from bridge.publish.capture.syntax import PREFIX, REPLACED, SYNTAXES
from bridge.publish.settings import EntityConfig
from bridge.transports.sql.tables import reflect
from bridge.transports.sql.transport import SqlTransport

SEPARATOR = "\x1f"


class Destination(NamedTuple):
    """A queue in the database. If it is an outbox, `onward` names the transport behind it."""

    transport: SqlTransport
    queue: str
    onward: str | None


class Trigger(NamedTuple):
    #: It ends in a hash of the definition, so a trigger that has the right name is up to date.
    name: str
    statements: list[str]


def scope_mark(*parts: object) -> str:
    """Stands, in the text of disabled scopes, for everything, for a table, or for one row."""
    return f"{SEPARATOR}{':'.join(map(str, parts)) or '*'}{SEPARATOR}"


class TriggerWriter:
    def __init__(
        self,
        connection: Connection,
        name: str,
        config: EntityConfig,
        destinations: Sequence[Destination],
    ) -> None:
        self._connection = connection
        self._name = name
        self._config = config
        self._destinations = destinations
        self._dialect = destinations[0].transport.database.dialect
        self._syntax = SYNTAXES[self._dialect.name]
        self._quote = connection.dialect.identifier_preparer.quote
        self.table: Table = reflect(connection, name)
        self._quoted = connection.dialect.identifier_preparer.format_table(self.table)
        self._columns = {c.name: c for c in self.table.columns if c.name not in config.ignore}
        primary = list(self.table.primary_key)
        self._key = primary[0] if len(primary) == 1 else None
        if self._key is not None and (_is_binary(self._key) or self._key.name in config.ignore):
            raise ConfigError(
                f"The key of {name} must be an integer, text or UUID, and not ignored."
            )
        self._foreign = [c for c in self._columns.values() if c is not self._key and _refers(c)]

    def triggers(self) -> Iterator[Trigger]:
        created = [self._emit("create", self._body("NEW"), self._is_enabled("NEW"))]
        updated = [self._emit("update", self._update_body(), self._update_condition())]
        deleted = [self._emit("delete", self._body("OLD"), self._is_enabled("OLD"))]
        if self._dialect.name == "sqlite" and (collisions := self._collisions()):
            yield from self._noting_replaced(collisions)
            created, updated = self._after_replace() + created, self._after_replace() + updated
        yield self._trigger("AFTER INSERT", created)
        yield self._trigger("AFTER UPDATE", updated)
        yield self._trigger("AFTER DELETE", deleted)
        if self._dialect.name == "postgresql":
            rows = f"{self._quoted} AS gone"
            emptied = self._emit("delete", self._body("gone"), self._is_enabled("gone"), rows)
            yield self._trigger("BEFORE TRUNCATE", [emptied])

    def probe(self) -> str:
        """A query that fails if a rule's value does not fit its column, as a trigger would."""
        both = f"{self._quoted} AS OLD, {self._quoted} AS NEW"
        return f"SELECT 1 FROM {both} WHERE 1 = 0 AND {self._update_condition()}"

    def _trigger(self, when: str, steps: Sequence[str]) -> Trigger:
        definition = repr(self._syntax.create("", when, self._quoted, steps))
        label = re.sub(r"[^a-z0-9]", "_", f"{self.table.name[:24]}_{when.split()[1]}".lower())
        name = f"{PREFIX}{label}_{hashlib.sha256(definition.encode()).hexdigest()[:10]}"
        return Trigger(name, self._syntax.create(name, when, self._quoted, steps))

    def _emit(self, action: str, body: str, condition: str, rows: str | None = None) -> str:
        """SQL that stores the event in each destination, which are all in one table."""
        text, transport = self._syntax.text, self._destinations[0].transport
        queues = []
        for _, queue, onward in self._destinations:
            fixed = {headers.TYPE: f"Entity.{self._name}.{action}"}
            fixed |= {headers.OUTBOX_TARGET: onward} if onward else {}
            opening = json.dumps(fixed | {headers.MESSAGE_ID: ""}, separators=(",", ":"))[:-2]
            queues.append(f"SELECT {text(queue)} AS queue, {text(opening)} AS opening")
        header_text = self._syntax.concat(["sent.opening", self._syntax.random_id, text('"}')])
        sources = [f"({' UNION ALL '.join(queues)}) AS sent", *([rows] if rows else [])]
        now = self._dialect.this_second
        statement = (
            f"INSERT INTO {transport.table} (body, headers, queue_name, created_at, available_at) "
            f"SELECT {body}, {header_text}, sent.queue, {now}, {now} "
            f"FROM {', '.join(sources)} WHERE {condition}"
        )
        if self._dialect.name != "postgresql" or not transport.options.use_notify:
            return statement
        channel = text(transport.options.table_name)
        notices = ", ".join(f"pg_notify({channel}, {text(it.queue)})" for it in self._destinations)
        return f"{statement}; IF FOUND THEN PERFORM {notices}; END IF"

    def _body(self, row: str, *more: str) -> str:
        text = self._syntax.text
        row_id = text("null") if self._key is None else self._json_of(row, self._key)
        keys = [text(',"foreign_keys":'), *self._keys(row)]
        return self._syntax.concat([text('{"id":'), row_id, *keys, *more, text("}")])

    def _update_body(self) -> str:
        syntax, text = self._syntax, self._syntax.text
        names = [
            f"CASE WHEN {self._differs(column)} THEN {text(',' + json.dumps(name))} ELSE '' END"
            for name, column in self._columns.items()
        ]
        more = [text(',"old_foreign_keys":'), *self._keys("OLD")]
        more += [text(',"modified_columns":['), f"substr({syntax.concat(names)}, 2)", text("]")]
        if self._key is not None:
            old_id = syntax.concat([text(',"old_id":'), self._json_of("OLD", self._key)])
            more.append(f"CASE WHEN {self._differs(self._key)} THEN {old_id} ELSE '' END")
        return self._body("NEW", *more)

    def _keys(self, row: str) -> list[str]:
        parts = [self._syntax.text("{")]
        for index, column in enumerate(self._foreign):
            label = f"{',' * bool(index)}{json.dumps(column.name)}:"
            parts += [self._syntax.text(label), self._json_of(row, column)]
        return [*parts, self._syntax.text("}")]

    def _update_condition(self) -> str:
        conditions = update_conditions(
            self._config.rules, self._columns, self._quote, self._dialect
        )
        if self._config.rules:
            # To its readers, a row with another key is another row.
            conditions += map(self._differs, self.table.primary_key)
        return f"({' OR '.join(conditions) or '1 = 0'}) AND {self._is_enabled('NEW')}"

    def _is_enabled(self, row: str) -> str:
        syntax = self._syntax
        marks = [syntax.text(scope_mark()), syntax.text(scope_mark(self._name))]
        if self._key is not None:
            opening, row_id = scope_mark(self._name, "")[:-1], self._of(row, self._key)
            parts = [syntax.text(opening), syntax.as_text(row_id), syntax.text(SEPARATOR)]
            marks.append(f"coalesce({syntax.concat(parts)}, '-')")
        found = " OR ".join(syntax.contains(syntax.disabled_scopes, mark) for mark in marks)
        return f"({syntax.disabled_scopes} = '' OR NOT ({found}))"

    def _collisions(self) -> list[str]:
        """For each unique key, SQL that finds the row which a new row collides with."""
        unique: dict[str, list[tuple[str | None, str]]] = {}
        for index, column, collation in self._connection.exec_driver_sql(
            "SELECT list.name, part.name, part.coll FROM pragma_index_list(?) AS list, "
            'pragma_index_xinfo(list.name) AS part WHERE list."unique" AND NOT list.partial '
            "AND part.key ORDER BY part.seqno",
            (self.table.name,),
        ):
            unique.setdefault(index, []).append((column, collation))
        keys: list[Any] = [
            *unique.values(),
            *([[(self._key.name, "BINARY")]] if self._key is not None else []),
        ]
        return sorted(
            {
                " AND ".join(
                    f"gone.{self._quote(name)} = NEW.{self._quote(name)} COLLATE {collation}"
                    for name, collation in key
                    if name
                )
                for key in keys
                if all(name in self._columns for name, _ in key)
            }
        )

    def _noting_replaced(self, collisions: Sequence[str]) -> Iterator[Trigger]:
        """REPLACE deletes rows silently. They are noted first, and told if it goes ahead."""
        source = self._syntax.text(self._name)
        note = (
            f"INSERT INTO {REPLACED.name} SELECT {source}, {self._body('gone')} "
            f"FROM {self._quoted} AS gone WHERE ({' OR '.join(collisions)}) "
            f"AND {self._is_enabled('gone')}"
        )
        identity = [self._quote(column.name) for column in self.table.primary_key] or ["rowid"]
        is_itself = " AND ".join(f"gone.{name} IS OLD.{name}" for name in identity)
        yield self._trigger("BEFORE INSERT", [self._forget_replaced(), note])
        yield self._trigger(
            "BEFORE UPDATE", [self._forget_replaced(), f"{note} AND NOT ({is_itself})"]
        )

    def _after_replace(self) -> list[str]:
        ours = f"noted.source = {self._syntax.text(self._name)}"
        told = self._emit("delete", "noted.body", ours, f"{REPLACED.name} AS noted")
        return [told, self._forget_replaced()]

    def _forget_replaced(self) -> str:
        return f"DELETE FROM {REPLACED.name} WHERE source = {self._syntax.text(self._name)}"

    def _of(self, row: str, column: Column[Any]) -> str:
        return f"{row}.{self._quote(column.name)}"

    def _json_of(self, row: str, column: Column[Any]) -> str:
        value = self._of(row, column)
        if getattr(column.type, "zerofill", False) or isinstance(column.type, mysql.BIT):
            value = f"({value} + 0)"  # As they stand, MariaDB fails the write over them.
        return self._syntax.as_json(value)

    def _differs(self, column: Column[Any]) -> str:
        return self._dialect.differs(self._of("OLD", column), self._of("NEW", column))


def _refers(column: Column[Any]) -> bool:
    """A declared foreign key, a part of a composite key, or one by its name."""
    by_name = column.name.endswith("_id") or column.name.startswith("fk_")
    return bool(column.foreign_keys or column.primary_key or by_name) and not _is_binary(column)


def _is_binary(column: Column[Any]) -> bool:
    return any(word in type(column.type).__name__.upper() for word in ("BINARY", "BLOB", "BYTEA"))
