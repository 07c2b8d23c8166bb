"""The `publish:` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from bridge.validation import OneOrMany, Section

DEFAULT_QUEUE = "publish.events"
DEFAULT_QUEUE_GROUP = "publish.sync"
OUTBOX = "publish.outbox"

Word = Annotated[str, Field(pattern=r"^[\w.-]+$")]


class Rule(Section):
    column: str
    operator: Literal["===", "==", "!=", "!==", "<>", "<", ">", "<=", ">="] | None = None
    value: bool | int | float | str | None = None

    @classmethod
    def expand(cls, short_form: Any) -> Any:
        return {"column": short_form}

    @property
    def compares(self) -> bool:
        return self.operator is not None or self.value is not None


class EntityConfig(Section):
    rules: OneOrMany[Rule] = Field(default_factory=list)
    #: Columns that no trigger reads, and that are left out where the row is the document.
    ignore: OneOrMany[str] = Field(default_factory=list)

    @classmethod
    def expand(cls, short_form: Any) -> Any:
        return {"rules": short_form}


class Scope(Section):
    """Where a document's store or locale comes from, if its publisher gives none."""

    required: bool = True
    value: str | None = None
    column: str | None = None

    @classmethod
    def expand(cls, short_form: Any) -> Any:
        return {"required": short_form} if isinstance(short_form, bool) else {"value": short_form}


def _mappings(given: Any) -> Any:
    """`[sku]` is short for `{sku: sku}`, and so is Spryker's `sku:id`."""
    if isinstance(given, str | list):
        names = [given] if isinstance(given, str) else given
        return {name: name for name in (str(entry).removesuffix(":id") for entry in names)}
    return given


class ResourceConfig(Section):
    target: str
    table: str | None = None
    publisher: Any = None
    store: Scope = Field(default_factory=lambda: Scope(required=False))
    locale: Scope = Field(default_factory=lambda: Scope(required=False))
    key_suffix_column: str | None = None
    #: The name of each look-up, with the field of the document that it goes by.
    mappings: Annotated[dict[Word, str], BeforeValidator(_mappings)] = Field(default_factory=dict)
    params: dict[str, Any] = Field(default_factory=dict)
    queue: str = DEFAULT_QUEUE
    queue_group: str = DEFAULT_QUEUE_GROUP


class PublishConfig(Section):
    connection: str | None = None
    entities: dict[str, EntityConfig] = Field(default_factory=dict)
    #: None for a target that only another application reaches.
    targets: dict[str, str | None] = Field(default_factory=dict, repr=False)
    resources: dict[Word, ResourceConfig] = Field(default_factory=dict)

    @property
    def watched(self) -> dict[str, EntityConfig]:
        """A resource's own table is watched without being listed."""
        tables = filter(None, (resource.table for resource in self.resources.values()))
        return {table: EntityConfig() for table in tables} | self.entities
