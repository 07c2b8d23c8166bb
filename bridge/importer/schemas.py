"""A schema turns a row's cells into typed values: by a table's columns, or by the user's class."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import cached_property
from typing import Any, get_args, get_type_hints

import marshmallow
from pydantic import BaseModel, TypeAdapter, ValidationError
from sqlalchemy import JSON, Column, Table

from bridge.errors import ConfigError
from bridge.handlers.discovery import alternatives
from bridge.importer.cells import Ambiguous, Parse, Spelling, require_unshortened
from bridge.importer.rejects import RowError
from bridge.text import qualified_name

Row = dict[str, Any]

#: What an empty cell becomes where the column's default is to apply.
OMITTED: Any = object()

_MARSHMALLOW_KINDS = {
    marshmallow.fields.Boolean: bool,
    marshmallow.fields.Integer: int,
    marshmallow.fields.Float: float,
    marshmallow.fields.Decimal: Decimal,
    marshmallow.fields.Date: date,
    marshmallow.fields.DateTime: datetime,
}


class Schema(ABC):
    #: The names that a header is matched against.
    names: list[str]

    @abstractmethod
    def parser(self, name: str, spelling: Spelling) -> Parse:
        """Reads one cell that has text, or raises `ValueError`."""

    @abstractmethod
    def empty(self, name: str) -> Any:
        """The value of an empty cell."""

    def holds_json(self, name: str) -> bool | None:
        """None where that is for a schema class, or a writer, to say."""
        return None

    def load(self, row: Row) -> Row:
        """Check a whole row of parsed cells, and leave out the `OMITTED`. Raises `RowError`."""
        for name in self._omittable:
            if row.get(name) is OMITTED:
                del row[name]
        return row

    @cached_property
    def _omittable(self) -> list[str]:
        return [name for name in self.names if self.empty(name) is OMITTED]


class NoSchema(Schema):
    """For a writer of the user's own, which is given the text."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)

    def parser(self, name: str, spelling: Spelling) -> Parse:
        return str

    def empty(self, name: str) -> Any:
        return None


class TableSchema(Schema):
    def __init__(self, table: Table, *, is_sqlite: bool) -> None:
        self._columns = {str(column.name): column for column in table.columns}
        self._is_sqlite = is_sqlite
        self.names = list(self._columns)

    def parser(self, name: str, spelling: Spelling) -> Parse:
        column = self._columns.get(name)
        kind = str if column is None else _python_type(column)
        parse = spelling.parser(kind)
        sql_type = getattr(column, "type", None)
        if parse is None:
            return _text(None if self._is_sqlite else getattr(sql_type, "length", None))
        if kind is Decimal:
            return _unrounded(parse, getattr(sql_type, "scale", None), as_float=self._is_sqlite)
        if kind is datetime:
            return _in_utc(parse, keeps_zone=getattr(sql_type, "timezone", False))
        return parse

    def holds_json(self, name: str) -> bool | None:
        column = self._columns.get(name)
        return None if column is None else _python_type(column) in (dict, list)

    def fit(self, row: Row) -> Row:
        """A last step: what a schema or step has made must meet the column's rules as well."""
        for name, value in row.items():
            is_plain = isinstance(value, str | Decimal | datetime)
            if is_plain and name in self._columns and not self.holds_json(name):
                spelling = Spelling(decimal=None if isinstance(value, str) else ".")
                try:
                    row[name] = self.parser(name, spelling)(str(value))
                except (ValueError, ArithmeticError) as error:
                    raise RowError(str(error), name) from None
        return row

    def empty(self, name: str) -> Any:
        column = self._columns.get(name)
        if column is None or (column.nullable and not column.primary_key):
            return None
        return OMITTED if column.server_default is not None or column.primary_key else None


class _UsersSchema(Schema):
    """The user's class gets each cell as text, with everyday spellings made standard."""

    _kinds: dict[str, Any]
    _nullable: set[str]

    def parser(self, name: str, spelling: Spelling) -> Parse:
        kind = self._kinds.get(name)
        parse = (
            spelling.parser(kind) if kind in (bool, int, float, Decimal, date, datetime) else None
        )

        def standardize(text: str) -> str:
            try:
                value = parse(text) if parse else text
            except Ambiguous:
                raise
            except ValueError:
                return text  # The class may have a validator that knows this form.
            return value.isoformat() if isinstance(value, date | time) else str(value)

        return standardize

    def empty(self, name: str) -> Any:
        return None if name in self._nullable or name not in self._kinds else OMITTED

    def load(self, row: Row) -> Row:
        given = {name: value for name, value in row.items() if name in self._kinds}
        loaded = self._load({k: v for k, v in given.items() if v is not OMITTED}, given.keys())
        return {name: value for name, value in row.items() if name not in given} | loaded

    @abstractmethod
    def _load(self, cells: Row, present: Iterable[str]) -> Row:
        """Leaves out the fields that the file lacks, so that their columns stay as they are."""


class PydanticSchema(_UsersSchema):
    def __init__(self, row_class: Any) -> None:
        self._adapter = TypeAdapter(row_class)
        hints = get_type_hints(row_class)
        if is_dataclass(row_class):
            self._fields = {field.name: field.name for field in fields(row_class) if field.init}
        else:
            declared = row_class.model_fields.items()
            self._fields = {field.alias or name: name for name, field in declared}
        self.names = list(self._fields)
        self._kinds = {key: alternatives(hints[name])[0] for key, name in self._fields.items()}
        self._nullable = {
            key for key, name in self._fields.items() if type(None) in get_args(hints[name])
        }

    def _load(self, cells: Row, present: Iterable[str]) -> Row:
        try:
            loaded = self._adapter.validate_python(cells)
        except ValidationError as error:
            first = error.errors()[0]
            column = str(first["loc"][0]) if first["loc"] else None
            found = f", not {cells[column]!r}" if column in cells else ""
            raise RowError(first["msg"] + found, column) from None
        absent = {self._fields[key] for key in self._fields.keys() - present}
        absent -= getattr(loaded, "model_fields_set", set())
        return {k: v for k, v in self._adapter.dump_python(loaded).items() if k not in absent}


class MarshmallowSchema(_UsersSchema):
    def __init__(self, schema: marshmallow.Schema) -> None:
        self._schema = schema
        self._fields = {field.data_key or name: field for name, field in schema.load_fields.items()}
        self.names = list(self._fields)
        self._kinds = {
            key: None
            if getattr(it, "format", None) not in (None, "iso")
            else _MARSHMALLOW_KINDS.get(type(it))
            for key, it in self._fields.items()
        }
        self._nullable = {key for key, field in self._fields.items() if field.allow_none}

    def _load(self, cells: Row, present: Iterable[str]) -> Row:
        try:
            loaded = self._schema.load(cells)
        except marshmallow.ValidationError as error:
            column, reasons = next(iter(error.messages_dict.items()))
            found = f" It is {cells[column]!r}." if column in cells else ""
            reason = " ".join(map(str, reasons)) + found
            raise RowError(reason, None if column == "_schema" else column) from None
        row = loaded if isinstance(loaded, dict) else vars(loaded)
        lacking = [self._fields[key] for key in self._fields.keys() - present]
        defaults = {field.attribute or field.name: field.load_default for field in lacking}
        # What a hook has derived for an absent field stays. Its mere default does not.
        return {
            name: value
            for name, value in row.items()
            if name not in defaults or not (callable(defaults[name]) or defaults[name] == value)
        }


def users_schema(given: Any) -> Schema:
    if isinstance(given, type) and issubclass(given, marshmallow.Schema):
        given = given()
    if isinstance(given, marshmallow.Schema):
        return MarshmallowSchema(given)
    if isinstance(given, type) and (is_dataclass(given) or issubclass(given, BaseModel)):
        return PydanticSchema(given)
    raise ConfigError(
        f"{qualified_name(given)} is no marshmallow schema, pydantic model or dataclass."
    )


def _python_type(column: Column[Any]) -> Any:
    if isinstance(column.type, JSON):
        return dict
    if getattr(column.type, "display_width", None) == 1:  # MySQL's BOOLEAN.
        return bool
    with suppress(NotImplementedError):
        return column.type.python_type
    return str


def _text(length: int | None) -> Parse:
    def parse(text: str) -> str:
        if length and len(text) > length:
            raise ValueError(f"it has {len(text)} characters, and the column takes {length}")
        if "E+" in text:
            require_unshortened(text)
        return text

    return parse


def _unrounded(parse: Callable[[str], Decimal], scale: int | None, *, as_float: bool) -> Parse:
    def parse_exactly(text: str) -> Decimal:
        number = parse(text)
        if as_float and len(text) > 15 and Decimal(repr(float(number))) != number:
            raise ValueError(f"{text!r} would be rounded, as SQLite keeps about 15 digits")
        if scale is not None and (shifted := number.scaleb(scale)) != shifted.to_integral_value():
            raise ValueError(f"{text!r} would be rounded, as the column keeps {scale} decimals")
        return number

    return parse_exactly


def _in_utc(parse: Callable[[str], datetime], *, keeps_zone: bool) -> Parse:
    def parse_as_utc(text: str) -> datetime:
        moment = parse(text)
        if moment.tzinfo is None:
            return moment.replace(tzinfo=UTC) if keeps_zone else moment
        return moment if keeps_zone else moment.astimezone(UTC).replace(tzinfo=None)

    return parse_as_utc
