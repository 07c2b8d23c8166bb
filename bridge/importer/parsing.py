"""From the raw rows of a chunk to typed ones, and to what is wrong with the others."""

import json
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from bridge.importer.cells import Spelling
from bridge.importer.chunks import Chunk
from bridge.importer.names import Names
from bridge.importer.rejects import REJECT_COLUMNS, RowError
from bridge.importer.schemas import Row, Schema

#: By the row's index in its chunk.
Problems = dict[int, Exception]

# JSON's own numbers and booleans have one spelling.
_JSON_SPELLING = Spelling(decimal=".")


class RowParser:
    def __init__(self, schema: Schema, names: Names, *, keeps_unknown: bool) -> None:
        self._schema = schema
        self._names = names
        self._keeps_unknown = keeps_unknown

    def parse(self, chunk: Chunk) -> tuple[list[tuple[int, Row]], Problems]:
        """The good rows, each with its index, and the problems of the others."""
        spelling = Spelling(chunk.decimal, chunk.date_order, chunk.delimiter == ";")
        problems: Problems = {}
        from_cells = self._from_cells(chunk, spelling, problems)
        rows = []
        for index, raw in enumerate(chunk.rows):
            if index in problems:
                continue
            try:
                row = from_cells[index] if type(raw) is list else self._from_object(raw, spelling)
                rows.append((index, self._schema.load(row)))
            except Exception as error:  # A schema is users' code, and raises anything.
                problems[index] = error
        return rows, problems

    def _from_cells(self, chunk: Chunk, spelling: Spelling, problems: Problems) -> list[Row]:
        """A column at a time, which spares a function call for most cells."""
        names = list(map(self._names.resolve, chunk.columns))
        table = []
        for index, raw in enumerate(chunk.rows):
            if type(raw) is not list or len(raw) != len(names):
                cells = raw if type(raw) is list else [""] * len(names)
                if problem := _misfit(names, cells):
                    problems[index] = problem
                raw = [*cells, *[""] * len(names)][: len(names)]
            table.append(raw)
        columns = {
            name: self._column(name, cells, spelling, problems)
            for name, cells in zip(names, zip(*table, strict=True), strict=False)
            if self._is_wanted(name)
        }
        rows = [dict(zip(columns, it, strict=False)) for it in zip(*columns.values(), strict=True)]
        return rows or [{} for _ in table]

    def _column(
        self, name: str, cells: Sequence[Any], spelling: Spelling, problems: Problems
    ) -> list[Any]:
        parse, empty = self._schema.parser(name, spelling), self._schema.empty(name)
        try:
            texts = list(map(str.strip, cells))
        except TypeError:
            texts = list(map(_as_text, cells))
        values, errors = {"": empty}, {}
        for text in set(texts) - {""}:
            try:
                values[text] = parse(text)
            except (ValueError, ArithmeticError, RecursionError) as error:
                errors[text] = RowError(str(error), name)
        for index, text in enumerate(texts) if errors else ():
            if text in errors:
                problems.setdefault(index, errors[text])
        return list(map(values.get, texts))

    def _is_wanted(self, name: str) -> bool:
        return bool(name) and (self._keeps_unknown or name in self._schema.names)

    def _from_object(self, raw: Any, spelling: Spelling) -> Row:
        try:
            fields = json.loads(raw, parse_float=Decimal) if isinstance(raw, str) else raw
        except (ValueError, RecursionError) as error:
            raise RowError(f"it is not JSON ({error}). Each line must be one object") from None
        if not isinstance(fields, dict):
            raise RowError("it is not a JSON object")
        row: Row = {}
        problems: Problems = {}
        for given, value in fields.items():
            name = self._names.resolve(given)
            if name in row:
                raise RowError("the object has it twice", name)
            if name in REJECT_COLUMNS or not self._is_wanted(name):
                continue
            holds_json = self._schema.holds_json(name)
            if holds_json or (holds_json is None and isinstance(value, dict | list)):
                row[name] = json.loads(json.dumps(value, default=float))
            else:
                own = spelling if isinstance(value, str) else _JSON_SPELLING
                [row[name]] = self._column(name, [value], own, problems)
        if problems:
            raise problems[0]
        return row


def _misfit(names: Sequence[str], cells: Sequence[Any]) -> RowError | None:
    """Delimiters at the end of a line, or of the header, stand for nothing."""
    if not any(map(_as_text, [*cells[len(names) :], *names[len(cells) :]])):
        return None
    fix = "Quote any cell that holds the delimiter" if len(cells) > len(names) else "Add the rest"
    return RowError(f"it has {len(cells)} cells, and the header has {len(names)}. {fix}")


def _as_text(value: Any) -> str:
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False, default=float)
    return "" if value is None else str(value).strip()
