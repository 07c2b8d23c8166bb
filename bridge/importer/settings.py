"""An entry of the `importers:` section."""

from typing import Any, Literal

from pydantic import Field, PositiveInt

from bridge.validation import OneOrMany, Section

DecimalMark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy"]


class WriterConfig(Section):
    table: str | None = None
    service: Any = None
    key: OneOrMany[str] = Field(default_factory=list)

    @classmethod
    def expand(cls, short_form: Any) -> Any:
        return {"service": short_form}


class ImporterConfig(Section):
    source: str | None = None
    writer: WriterConfig
    schema_: Any = Field(default=None, alias="schema")
    steps: OneOrMany[Any] = Field(default_factory=list)
    transport: str | None = None
    connection: str = "default"
    chunk_size: PositiveInt = 500
    encoding: str = "utf-8"
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
