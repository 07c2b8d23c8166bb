"""Rows that were set aside, and the file in which they can be fixed and imported again."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from bridge.errors import BridgeError

REJECT_COLUMNS = ("import_file", "import_line", "import_column", "import_reason")

_FORMULA = re.compile(r"'*\s*[=+\-@\t\r\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[\d.,]+")


class RowError(BridgeError):
    """Raise this in a schema, step or writer to reject a row, and to name the column at fault."""

    def __init__(self, reason: str, column: str | None = None) -> None:
        super().__init__(reason)
        self.column = column


class Reject(NamedTuple):
    file: str
    line: int
    column: str | None
    reason: str
    #: As it was read, under `columns` if it is a list.
    row: Any
    columns: list[str]
    delimiter: str

    def __str__(self) -> str:
        return ": ".join(filter(None, (f"{self.file}:{self.line}", self.column, self.reason)))


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json")


def guarded(cell: Any) -> str:
    """An apostrophe in front makes a spreadsheet show the cell, and not compute it."""
    text = "" if cell is None else str(cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_rejects(path: Path, rejects: Iterable[Reject]) -> Iterator[Path]:
    """Yields each file written. Rows under another header, or from JSON, get their own."""
    drafts: dict[tuple[Any, ...], Path] = {}
    for (columns, delimiter), alike in groupby(
        rejects, lambda it: (tuple(it.columns), it.delimiter)
    ):
        is_new = (columns, delimiter) not in drafts
        suffix = (
            path.suffix if is_json_lines(path) != bool(columns) else ".csv" if columns else ".jsonl"
        )
        numbered = f"{path.stem}-{len(drafts) + 1}" if drafts else path.stem
        # Written aside, as the file that is being imported may be this very one.
        draft = drafts.setdefault((columns, delimiter), path.with_name(f"{numbered}{suffix}.part"))
        with draft.open(
            "w" if is_new else "a", encoding="utf-8", errors="backslashreplace", newline=""
        ) as file:
            if columns:
                # Without the byte-order mark, Excel misreads UTF-8.
                file.write("\ufeff" * is_new)
                _write_csv(file, [(*REJECT_COLUMNS, *columns)] * is_new, alike, delimiter)
            else:
                file.writelines(map(_as_json_line, alike))
    yield from (draft.replace(draft.with_suffix("")) for draft in drafts.values())


def _write_csv(file: TextIO, header: list[Any], rejects: Iterable[Reject], delimiter: str) -> None:
    # All quoted, or a spreadsheet that splits at another delimiter could find a formula inside.
    writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
    writer.writerows(map(guarded, row) for row in header)
    writer.writerows(map(guarded, (*reject[:4], *reject.row)) for reject in rejects)


def _as_json_line(reject: Reject) -> str:
    """The row's own text is kept, so that no number in it changes."""
    row = reject.row if isinstance(reject.row, str) else json.dumps(reject.row)
    notes = json.dumps(dict(zip(REJECT_COLUMNS, reject, strict=False)), ensure_ascii=False)
    if row.endswith("}") and row.strip("{} "):
        return f"{row[:-1]}, {notes[1:]}\n"
    return f'{notes[:-1]}, "import_row": {json.dumps(row)}}}\n'
