"""What users write: a publisher turns ids into documents."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from bridge.publish.pipeline import Pipeline


@dataclass(frozen=True, slots=True)
class Document:
    id: Any
    data: Any
    store: str | None = None
    locale: str | None = None
    #: Kept in the mirror beside `data`, and never sent to the target.
    structured_data: Any = None


class Publisher:
    """Its constructor's arguments come from `services:`."""

    #: Message classes, names, or patterns with `*`. By default, the events of its own table.
    subscribed_events: Sequence[str | type] = ()

    #: Set when the messenger builds the publisher.
    pipeline: "Pipeline"

    def affected_ids(self, events: Sequence[Any], connection: "Connection") -> Iterable[Any]:
        """The ids whose documents these events may have changed. By default, their own."""
        ids = (getattr(event, name, None) for event in events for name in ("id", "old_id"))
        return [value for value in ids if value is not None]

    def documents(self, ids: Sequence[Any], connection: "Connection") -> Iterable[Document]:
        """Read through this connection. An id that yields nothing is unpublished."""
        return self.pipeline.source.rows_as_documents(ids, connection)

    def handle_bulk(self, events: Sequence[Any], event_name: str) -> None:
        """An override is called once for each event name in a batch."""
        self.publish(self.pipeline.affected_ids(events))

    def publish(self, ids: Iterable[Any]) -> None:
        """Lock these ids, build their documents, and send what has changed to the target."""
        self.pipeline.publish(ids)
