"""How each database spells the pieces of a trigger."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from sqlalchemy import Column, MetaData, Table, Text

PREFIX = "messenger_publish_"

_SQLITE_ONLY = MetaData()
#: Its one row exists only inside the transaction that has disabled events.
DISABLED = Table(f"{PREFIX}disabled", _SQLITE_ONLY, Column("scopes", Text))
#: The delete events of rows that the current statement is about to replace.
REPLACED = Table(f"{PREFIX}replaced", _SQLITE_ONLY, Column("source", Text), Column("body", Text))


class Syntax(ABC):
    tables: Sequence[Table] = ()
    #: SQL for the scopes in which this connection has disabled events.
    disabled_scopes: str
    #: Statements that set them, to the text `?`.
    set_disabled_scopes: Sequence[str]
    random_id: str
    #: SQL that lists our triggers as (name, table, the table as SQL names it, is it enabled).
    list_triggers: str

    def text(self, value: str) -> str:
        return "'{}'".format(value.replace("'", "''"))

    def concat(self, parts: Sequence[str]) -> str:
        return f"({' || '.join(parts)})"

    def contains(self, haystack: str, needle: str) -> str:
        return f"instr({haystack}, {needle}) > 0"

    @abstractmethod
    def as_text(self, value: str) -> str: ...

    @abstractmethod
    def as_json(self, value: str) -> str: ...

    @abstractmethod
    def create(self, name: str, when: str, table: str, steps: Sequence[str]) -> list[str]: ...

    def drop(self, name: str, table: str) -> list[str]:
        return [f"DROP TRIGGER IF EXISTS {name}"]


class SqliteSyntax(Syntax):
    tables = (DISABLED, REPLACED)
    disabled_scopes = f"coalesce((SELECT scopes FROM {DISABLED.name}), '')"
    set_disabled_scopes = (
        f"DELETE FROM {DISABLED.name}",
        f"INSERT INTO {DISABLED.name} SELECT scopes FROM (SELECT ? AS scopes) WHERE scopes <> ''",
    )
    random_id = "lower(hex(randomblob(16)))"
    list_triggers = "SELECT name, tbl_name, tbl_name, 1 FROM sqlite_master WHERE type = 'trigger'"

    def as_text(self, value: str) -> str:
        return f"CAST({value} AS TEXT)"

    def as_json(self, value: str) -> str:
        # Any column may hold a blob here, and failing on one would fail the application's write.
        return f"json_quote(CASE typeof({value}) WHEN 'blob' THEN hex({value}) ELSE {value} END)"

    def create(self, name: str, when: str, table: str, steps: Sequence[str]) -> list[str]:
        return [f"CREATE TRIGGER {name} {when} ON {table} BEGIN\n  {_block(steps)}\nEND"]


class PostgresSyntax(Syntax):
    disabled_scopes = "coalesce(current_setting('messenger.disabled', true), '')"
    set_disabled_scopes = ("SELECT set_config('messenger.disabled', ?, true)",)
    random_id = "gen_random_uuid()::text"
    list_triggers = (
        "SELECT tgname, relname, tgrelid::regclass::text, tgenabled IN ('O', 'A') "
        "FROM pg_trigger JOIN pg_class ON pg_class.oid = tgrelid WHERE tgparentid = 0"
    )

    def contains(self, haystack: str, needle: str) -> str:
        return f"strpos({haystack}, {needle}) > 0"

    def as_text(self, value: str) -> str:
        return f"{value}::text"

    def as_json(self, value: str) -> str:
        return f"coalesce(to_json({value})::text, 'null')"

    def create(self, name: str, when: str, table: str, steps: Sequence[str]) -> list[str]:
        each = "STATEMENT" if "TRUNCATE" in when else "ROW"
        # As the definer, so that a writer needs no rights on the queue's table.
        function = (
            f"CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql "
            f"SECURITY DEFINER SET search_path FROM CURRENT AS $messenger$ BEGIN\n"
            f"  {_block(steps)}\n  RETURN NULL;\nEND $messenger$"
        )
        trigger = (
            f"CREATE TRIGGER {name} {when} ON {table} FOR EACH {each} EXECUTE FUNCTION {name}()"
        )
        return [function, f"DROP TRIGGER IF EXISTS {name} ON {table}", trigger]

    def drop(self, name: str, table: str) -> list[str]:
        return [f"DROP TRIGGER IF EXISTS {name} ON {table}", f"DROP FUNCTION IF EXISTS {name}()"]


class MysqlSyntax(Syntax):
    disabled_scopes = "CAST(coalesce(@messenger_disabled, '') AS BINARY)"
    set_disabled_scopes = ("SET @messenger_disabled = ?",)
    random_id = "CONVERT(uuid() USING utf8mb4) COLLATE utf8mb4_bin"
    list_triggers = (
        "SELECT trigger_name, event_object_table, event_object_table, 1 "
        "FROM information_schema.triggers WHERE trigger_schema = DATABASE()"
    )

    def text(self, value: str) -> str:
        return super().text(value.replace("\\", "\\\\"))

    def concat(self, parts: Sequence[str]) -> str:
        return f"CONCAT({', '.join(parts)})"

    def as_text(self, value: str) -> str:
        return f"CONVERT({value} USING utf8mb4) COLLATE utf8mb4_bin"

    def as_json(self, value: str) -> str:
        return self.as_text(f"JSON_EXTRACT(JSON_ARRAY({value}), '$[0]')")

    def create(self, name: str, when: str, table: str, steps: Sequence[str]) -> list[str]:
        # One statement, so that no client needs another delimiter to run it.
        (step,) = steps
        return [f"CREATE TRIGGER {name} {when} ON {table} FOR EACH ROW\n  {step}"]


def _block(steps: Sequence[str]) -> str:
    return "\n  ".join(f"{step};" for step in steps)


SYNTAXES = {"sqlite": SqliteSyntax(), "postgresql": PostgresSyntax(), "mysql": MysqlSyntax()}
