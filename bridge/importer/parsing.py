"""From the raw rows of a chunk to typed ones, and to rejects."""

import json
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from bridge.importer.cells import Parse, Spelling
from bridge.importer.chunks import Chunk
from bridge.importer.names import Names
from bridge.importer.rejects import REJECT_COLUMNS, RowError
from bridge.importer.schemas import OMITTED, Row, Schema

#: A column's name, how to read its cells, and what an empty one becomes.
Plan = list[tuple[str, Parse, Any]]

# JSON's own numbers and booleans have one spelling.
_JSON_SPELLING = Spelling(decimal=".")


class RowParser:
    def __init__(self, schema: Schema, names: Names, *, keeps_unknown: bool) -> None:
        self._schema = schema
        self._names = names
        self._keeps_unknown = keeps_unknown

    def parse(self, chunk: Chunk) -> Iterator[tuple[int, Row | Exception]]:
        """For each row, its index in the chunk, and its values or what is wrong with it."""
        spelling = Spelling(chunk.decimal, chunk.date_order, chunk.delimiter == ";")
        plan = [self._column(self._names.resolve(name), spelling) for name in chunk.columns]
        omits = any(empty is OMITTED for _, _, empty in plan) or not plan
        unwanted = [name for name, _, _ in plan if not self._is_wanted(name)]
        for index, raw in enumerate(chunk.rows):
            try:
                row = (
                    _from_cells(plan, raw)
                    if type(raw) is list
                    else self._from_object(raw, spelling)
                )
                for name in unwanted:
                    row.pop(name, None)
                row = self._schema.load(row)
                yield index, {k: v for k, v in row.items() if v is not OMITTED} if omits else row
            except Exception as error:  # A schema is users' code, and raises anything.
                yield index, error

    def _column(self, name: str, spelling: Spelling) -> tuple[str, Parse, Any]:
        return name, self._schema.parser(name, spelling), self._schema.empty(name)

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
        for given, value in fields.items():
            name = self._names.resolve(given)
            if name in row:
                raise RowError("the object has it twice", name)
            if name in REJECT_COLUMNS or not self._is_wanted(name):
                continue
            if isinstance(value, dict | list):
                row[name] = json.loads(json.dumps(value, default=float))
            else:
                column = self._column(name, spelling if isinstance(value, str) else _JSON_SPELLING)
                row |= _from_cells([column], [value])
        return row


def _from_cells(plan: Plan, cells: Sequence[Any]) -> Row:
    if len(cells) != len(plan):
        cells = _fitted(plan, cells)
    row = {}
    try:
        for (name, parse, empty), cell in zip(plan, cells, strict=False):
            text = cell.strip() if type(cell) is str else _as_text(cell)
            row[name] = parse(text) if text else empty
    except (ValueError, ArithmeticError) as error:
        raise RowError(str(error), name) from None
    return row


def _fitted(plan: Plan, cells: Sequence[Any]) -> Sequence[Any]:
    """Delimiters at the end of a line, or of the header, stand for nothing."""
    unmatched = [*cells[len(plan) :], *(name for name, _, _ in plan[len(cells) :])]
    if any(str(it).strip() for it in unmatched):
        fix = (
            "Quote any cell that holds the delimiter" if len(cells) > len(plan) else "Add the rest"
        )
        raise RowError(f"it has {len(cells)} cells, and the header has {len(plan)}. {fix}")
    return cells


def _as_text(value: Any) -> str:
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
