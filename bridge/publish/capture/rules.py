"""A table's rules, as the SQL condition under which an update raises its event."""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

from sqlalchemy import Boolean, Column, Float, Integer, Numeric, String

from bridge.errors import ConfigError
from bridge.publish.capture.syntax import SYNTAXES, Syntax
from bridge.publish.settings import Rule
from bridge.text import suggest
from bridge.transports.sql.dialects import Dialect

_NEGATIONS = ("!=", "!==", "<>")


def update_conditions(
    rules: Sequence[Rule],
    columns: Mapping[str, Column[Any]],
    quote: Callable[[str], str],
    dialect: Dialect,
) -> list[str]:
    """Any one suffices. A comparison must hold for the new or the old value of a changed column."""
    conditions = []
    for rule in rules or [Rule(column="*")]:
        if rule.column != "*" and rule.column not in columns:
            raise ConfigError(
                f"There is no column '{rule.column}'. {suggest(rule.column, columns)}"
            )
        if rule.value is None and rule.operator in ("<", ">", "<=", ">="):
            raise ConfigError(f"The rule for '{rule.column}' needs a value for {rule.operator}.")
        chosen = columns.values() if rule.column == "*" else [columns[rule.column]]
        for column in chosen:
            if rule.column == "*" and not _is_of_its_kind(column, rule.value):
                continue
            old, new = (f"{row}.{quote(column.name)}" for row in ("OLD", "NEW"))
            condition = dialect.differs(old, new)
            if rule.compares:
                literal = _literal(column, rule.value, SYNTAXES[dialect.name])
                holds = (
                    _comparison(value, rule.operator or "===", literal) for value in (new, old)
                )
                condition += f" AND ({' OR '.join(holds)})"
            conditions.append(f"({condition})")
    return conditions


def _comparison(value: str, operator: str, literal: str | None) -> str:
    if literal is None:
        return f"{value} IS {'NOT NULL' if operator in _NEGATIONS else 'NULL'}"
    if operator in _NEGATIONS:
        return f"{value} IS NULL OR {value} <> {literal}"
    return f"{value} {'=' if operator.startswith('==') else operator} {literal}"


def _is_number(column: Column[Any]) -> bool:
    return isinstance(column.type, Integer | Numeric | Float)


def _is_of_its_kind(column: Column[Any], value: object) -> bool:
    """Which columns `*` compares with a value."""
    if isinstance(value, bool):
        return isinstance(column.type, Boolean) or getattr(column.type, "display_width", 0) == 1
    if isinstance(value, str):
        return isinstance(column.type, String) and not hasattr(column.type, "enums")
    return value is None or _is_number(column)


def _literal(column: Column[Any], value: object, syntax: Syntax) -> str | None:
    """The value in the column's own type."""
    if value is None:
        return None
    try:
        if isinstance(column.type, Boolean):
            return {"true": "TRUE", "1": "TRUE", "false": "FALSE", "0": "FALSE"}[str(value).lower()]
        if not _is_number(column):
            return syntax.text(str(value))
        if (number := Decimal(int(value) if isinstance(value, bool) else str(value))).is_finite():
            return str(number)
    except (KeyError, InvalidOperation):
        pass
    raise ConfigError(f"The column '{column.name}' cannot be compared with {value!r}.")
