"""The queue message, which a direct import passes around as well."""

from dataclasses import dataclass, field
from typing import Any

from bridge.importer.settings import DateOrder, DecimalMark
from bridge.messages import NamedMessage


@dataclass(frozen=True)
class Chunk(NamedMessage):
    message_name = "import.rows"

    importer: str
    #: Higher for a later import. Of two rows with one key, the higher (run, line) wins.
    run: int
    lines: list[int]
    #: Each is a list of cells under `columns`, an object, or the JSON text of an object.
    rows: list[Any]
    columns: list[str] = field(default_factory=list)
    file: str = ""
    delimiter: str = ","
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    events: bool = True

    def __post_init__(self) -> None:
        if len(self.lines) != len(self.rows):
            raise ValueError("each row needs its line")
        if not 0 <= self.run < 2**63 or min(self.lines, default=0) < 0:
            raise ValueError("run and lines must not be negative, and run must fit 63 bits")
