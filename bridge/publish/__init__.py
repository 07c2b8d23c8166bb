"""Publish and synchronize: changes in a database reach Redis and search."""

from bridge.publish.capture.disabling import events_disabled
from bridge.publish.events import EntityEvent, entity_event
from bridge.publish.publisher import Document, Publisher
from bridge.publish.reader import Reader

__all__ = ["Document", "EntityEvent", "Publisher", "Reader", "entity_event", "events_disabled"]
