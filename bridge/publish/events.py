"""The messages of the pipeline."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

from pydantic import ConfigDict
from pydantic_core import to_jsonable_python

from bridge.errors import UnsupportedMessage
from bridge.messages import NamedMessage, NamedModel

ACTIONS = ("create", "update", "delete")


@dataclass(frozen=True, slots=True)
class EntityEvent(NamedMessage):
    """A row has changed. Each table and action has a subclass, named `Entity.<table>.<action>`."""

    table: ClassVar[str]
    action: ClassVar[str]

    #: None for a table whose primary key is not one column.
    id: Any = None
    #: Set by an update that changed the primary key.
    old_id: Any = None
    #: As they are now, or for a delete as they last were.
    foreign_keys: dict[str, Any] = field(default_factory=dict)
    old_foreign_keys: dict[str, Any] = field(default_factory=dict)
    modified_columns: list[str] = field(default_factory=list)

    def values_of(self, column: str) -> set[Any]:
        """What a foreign key points to, and what it pointed to before."""
        if column not in self.foreign_keys:
            known = ", ".join(self.foreign_keys) or "none"
            raise KeyError(f"{self.message_name} has no foreign key '{column}'. It has: {known}.")
        return {self.foreign_keys[column], self.old_foreign_keys.get(column)} - {None}


@cache
def entity_event_class(table: str, action: str) -> type[EntityEvent]:
    if action not in ACTIONS:
        raise UnsupportedMessage(f"'{action}' is no action. Use one of: {', '.join(ACTIONS)}.")
    name = f"Entity.{table}.{action}"
    members = {"message_name": name, "table": table, "action": action, "__slots__": ()}
    return type(name, (EntityEvent,), members)


def entity_event(table: str, action: str, id: Any = None, **fields: Any) -> EntityEvent:
    """An event to dispatch by hand, as if a trigger had raised it."""
    # A trigger writes JSON, in which a key such as a UUID is a string.
    values = to_jsonable_python({"id": id, **fields}, bytes_mode="base64")
    return entity_event_class(table, action)(**values)


class ForeignEvent(NamedModel):
    """Stands in for a message that a publisher names, and for which there is no class here."""

    model_config = ConfigDict(extra="allow")

    id: Any = None


@dataclass(frozen=True)
class Republish(NamedMessage):
    message_name = "publish.republish"

    resource: str
    ids: list[str]


@dataclass(frozen=True)
class Resync(NamedMessage):
    """Send the mirror's entries after this key to the target, and then ask for the next ones."""

    message_name = "publish.resync"

    resource: str
    after: str = ""


@dataclass(frozen=True, slots=True)
class Entry:
    key: str
    version: int
    #: The document as JSON text, or None to delete it.
    data: str | None


@dataclass(frozen=True)
class Sync(NamedMessage):
    """Everything that a target needs, so that an application without the database can apply it."""

    message_name = "publish.sync"

    resource: str
    target: str
    epoch: int
    entries: list[Entry]
    params: dict[str, Any] = field(default_factory=dict)
