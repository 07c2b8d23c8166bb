"""Reads CSV and JSON Lines a row at a time, as people and spreadsheets save them."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from bridge.errors import BridgeError, ConfigError
from bridge.importer.names import Names
from bridge.importer.rejects import REJECT_COLUMNS, is_json_lines, unguarded

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 30
_MAX_LINE = 4 * 1024 * 1024


class UnreadableFile(BridgeError):
    """The file as a whole is wrong, and not just one of its rows."""


class SourceFile:
    """Checks all of the text first, so that a wrong encoding stores nothing."""

    def __init__(self, path: Path, encoding: str, delimiter: str | None, names: Names) -> None:
        self.path = path
        self._encoding = "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding
        self._names = names
        self.line_count = self._count_lines()
        self.delimiter = delimiter or ","
        self.columns: list[str] = []
        self._header_line = 0
        self._is_rejects = False
        if is_json_lines(path):
            if next(self.rows(), (0, ""))[1].startswith("["):
                raise UnreadableFile(f"{path} is a JSON array. Write one object on each line.")
        else:
            csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE))
            self._find_header(delimiter or _DELIMITERS)

    def rows(self) -> Iterator[tuple[int, Any]]:
        """Each row that is not empty, with the line on which it starts."""
        with self._open() as file:
            if is_json_lines(self.path):
                yield from ((n, line.strip()) for n, line in enumerate(file, 1) if line.strip())
                return
            reader = csv.reader(
                islice(file, self._header_line, None),
                delimiter=self.delimiter,
                skipinitialspace=True,
                strict=True,
            )
            first = line = self._header_line + 1
            try:
                for cells in reader:
                    if self._is_rejects:
                        cells = list(map(unguarded, cells[len(REJECT_COLUMNS) :]))
                    # A header comes again where two exports were joined.
                    if "".join(cells).strip() and cells != self.columns:
                        yield line, cells
                    line = first + reader.line_num
            except csv.Error as error:
                raise UnreadableFile(
                    f"{self.path}:{line}: {error}. A quote is not closed here, or has a space "
                    'after it, or is not doubled as "" inside a cell. No row from here on was read.'
                ) from None

    def _open(self) -> TextIO:
        try:
            return self.path.open(encoding=self._encoding)
        except LookupError:
            raise ConfigError(f"There is no encoding '{self._encoding}'. Try cp1252.") from None
        except OSError as error:
            raise ConfigError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _count_lines(self) -> int:
        count = unbroken = 0
        with self._open() as file:
            try:
                while block := file.read(65536):
                    if "\0" in block:
                        line = count + block.partition("\0")[0].count("\n") + 1
                        raise UnreadableFile(
                            f"{self.path}:{line}: The line has a NUL character. Remove it, or if "
                            "the file is UTF-16, give --encoding utf-16-le."
                        )
                    count += block.count("\n")
                    unbroken = len(block.rpartition("\n")[2]) + unbroken * ("\n" not in block)
                    if unbroken > _MAX_LINE:
                        raise UnreadableFile(f"{self.path}:{count + 1}: The line passes 4 MiB.")
            except UnicodeError:
                raise UnreadableFile(
                    f"{self.path} is not {self._encoding.removesuffix('-sig')} text. Save it as "
                    "CSV in UTF-8, or name its encoding: --encoding cp1252 for Excel's CSV, or "
                    "--encoding utf-16 for its Unicode text."
                ) from None
        return count

    def _find_header(self, delimiters: str) -> None:
        """The first row with the most known names. Failing those, the first of a table."""
        with self._open() as file:
            lines = list(islice(file, _LINES_ABOVE_HEADER))
        known = {*self._names.known, *REJECT_COLUMNS}
        best: tuple[int, ...] = ()
        for delimiter in delimiters:
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            rows = [(cells, reader.line_num) for cells in reader if "".join(cells).strip()]
            for (cells, line), (following, _) in zip(rows, [*rows[1:], *rows[-1:]], strict=True):
                names = [self._names.resolve(cell) for cell in cells if cell.strip()]
                starts_a_table = len(names) > 1 and len(cells) == len(following)
                score = (len(known.intersection(names)), starts_a_table, -line, len(names))
                if score > best:
                    best, self._header_line = score, line
                    self.columns, self.delimiter = cells, delimiter
        if not self.columns:
            raise UnreadableFile(f"{self.path} is empty. It needs a header line.")
        self._is_rejects = tuple(self.columns[: len(REJECT_COLUMNS)]) == REJECT_COLUMNS
        if self._is_rejects:
            self.columns = list(map(unguarded, self.columns[len(REJECT_COLUMNS) :]))
        counts = Counter(self._names.resolve(cell) for cell in self.columns if cell.strip())
        if twice := [name for name, count in counts.items() if count > 1]:
            raise UnreadableFile(
                f"{self.path}:{self._header_line}: The header has '{twice[0]}' twice. Remove one."
            )
