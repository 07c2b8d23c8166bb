"""Builds the `publish:` section: its queues, subscriptions, pipelines and targets."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, cast

from bridge.config.loading import Settings
from bridge.config.services import Services
from bridge.envelope import Envelope
from bridge.errors import ConfigError, require_known
from bridge.handlers.declaration import HandlerOptions
from bridge.handlers.discovery import Handler
from bridge.messages import is_message_class
from bridge.publish.capture.installer import Installer
from bridge.publish.capture.triggers import Destination
from bridge.publish.events import (
    ACTIONS,
    EntityEvent,
    ForeignEvent,
    Republish,
    Resync,
    Sync,
    entity_event_class,
)
from bridge.publish.pipeline import CHUNK, Pipeline
from bridge.publish.publisher import Publisher
from bridge.publish.publishing import Publishing
from bridge.publish.settings import DEFAULT_QUEUE, OUTBOX, PublishConfig, ResourceConfig
from bridge.publish.source import SourceTable
from bridge.publish.synchronizer import Synchronizer
from bridge.publish.targets import open_target
from bridge.publish.targets.base import Target
from bridge.routing.router import Route, Router
from bridge.serializer import MessageCatalog, SymfonySerializer
from bridge.serializer.formats import SYMFONY_FORMAT
from bridge.text import qualified_name, suggest
from bridge.transports.sql.transport import SqlTransport
from bridge.worker.source import Source

# Short, since one change on an idle system waits this long for company.
_BATCH = HandlerOptions(batch_size=CHUNK, batch_timeout=0.025)


class PublishBuilder:
    """Three steps: before handlers are found, after that, and once the transports exist."""

    def __init__(self, settings: Settings, services: Services, catalog: MessageCatalog) -> None:
        self._settings = settings
        self._services = services
        self._catalog = catalog
        with settings.at("publish"):
            self._config = config = PublishConfig.parse(settings.messenger.publish)
        # An application that only applies sync messages builds nothing, and needs no database.
        self._resources = {
            name: it for name, it in config.resources.items() if it.table or it.publisher
        }
        self._events = [entity_event_class(t, action) for t in config.watched for action in ACTIONS]
        self._publishers: dict[str, Callable[[], Publisher]] = {}
        self._queues_of: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._event_map: list[dict[str, str]] = []
        self._queues: list[str] = []
        for message_class in (*self._events, Republish, Resync, Sync):
            catalog.add(message_class)
        if self._resources or self._events:
            with settings.at("publish", "connection"):
                self._add_default_transports()

    def _add_default_transports(self) -> None:
        messenger, resources = self._settings.messenger, self._resources.values()
        # `consume --all` takes them in this order, which finishes work before it starts more.
        groups, queues = [it.queue_group for it in resources], [it.queue for it in resources]
        self._queues = list(dict.fromkeys([*groups, *queues, DEFAULT_QUEUE]))
        needs_outbox = any(name in messenger.transports for name in self._queues)
        for name in [*[OUTBOX] * needs_outbox, *self._queues]:
            self._settings.provide_queue(name, self._config.connection or "default")

    def subscribe(self, found: list[Handler], router: Router) -> list[Handler]:
        """The application's handlers, with each entity event tied to a queue, and then ours."""
        handlers = [pinned for handler in found for pinned in self._pin(handler)]
        for name, resource in self._resources.items():
            with self._settings.at("publish", "resources", name, "publisher"):
                handlers += self._publisher_handlers(name, resource)
        covered = {(it.message_class, it.options.from_transport) for it in handlers}
        for event in self._events:
            queues = self._queues_of[event.table] or {DEFAULT_QUEUE: None}
            self._queues_of[event.table] = queues
            router.routes[event] = Route(list(queues))
            # A table's triggers write every action to each of its queues, wanted there or not.
            for queue in (it for it in queues if (event, it) not in covered):
                options = HandlerOptions(from_transport=queue)
                handlers.append(Handler("publish.unwanted", event, options, False, {}, _ignoring))
        plain, needs = HandlerOptions(), {"envelope": Envelope}
        handlers.append(Handler("publish.sync", Sync, plain, False, needs, self._sync_function))
        for request in (Republish, Resync):
            handlers.append(
                Handler("publish.request", request, plain, False, {}, self._request_function)
            )
        return handlers

    def _pin(self, handler: Handler) -> Iterator[Handler]:
        """Each queue of a table gets its own copy of an event, and a handler is to see only one."""
        events = [event for event in self._events if issubclass(event, handler.message_class)]
        if not issubclass(handler.message_class, EntityEvent) or not events:
            yield handler
            return
        queue = handler.options.from_transport or DEFAULT_QUEUE
        bus = self._settings.messenger.transports[queue].bus or self._settings.default_bus
        if handler.options.bus not in (None, bus):
            with self._settings.at("subscribers"):
                raise ConfigError(
                    f"{queue} is handled on '{bus}'. Remove the bus of {handler.name}."
                )
        for event in events:
            self._queues_of[event.table][queue] = None
            self._note(event.message_name, handler.name, queue)
            options = replace(handler.options, from_transport=queue)
            yield replace(handler, message_class=event, options=options)

    def _publisher_handlers(self, name: str, resource: ResourceConfig) -> Iterator[Handler]:
        kind, provide = self._services.class_and_provider(resource.publisher or Publisher)
        title = qualified_name(kind)
        if not issubclass(kind, Publisher):
            raise ConfigError(f"{title} must inherit bridge.publish.Publisher.")
        if not resource.table and (
            kind.documents is Publisher.documents or not kind.subscribed_events
        ):
            raise ConfigError(
                f"Without a `table`, {title} needs subscribed_events and documents()."
            )
        # Each resource gets a publisher of its own, even where two name one service.
        self._publishers[name] = lambda: copy(provide())
        knows_only_its_own = (
            kind.affected_ids is Publisher.affected_ids
            and kind.handle_bulk is Publisher.handle_bulk
        )
        wanted = kind.subscribed_events or [f"Entity.{resource.table}.*"]
        for event in dict.fromkeys(it for entry in wanted for it in self._classes_of(entry)):
            queue = resource.queue if issubclass(event, EntityEvent) else None
            if queue:
                self._queues_of[event.table][queue] = None
            is_another_tables = queue and event.table != resource.table
            if knows_only_its_own and (is_another_tables or not _has_id(event)):
                raise ConfigError(
                    f"{title} subscribes to {event.message_name}, which does not carry its ids. "
                    "Give it a method affected_ids(events, connection)."
                )
            self._note(event.message_name, title, queue or "-", resource)
            options = replace(_BATCH, from_transport=queue)
            load = partial(self._publisher_function, name)
            yield Handler(f"publish.resource.{name}", event, options, False, {}, load)

    def _classes_of(self, entry: Any) -> list[Any]:
        if is_message_class(entry):
            self._catalog.add(entry)
            return [entry]
        if classes := self._catalog.matching(str(entry)):
            return classes
        if str(entry).startswith("Entity.") or "*" in str(entry):
            raise ConfigError(
                f"No event matches '{entry}'. A table must be listed under `entities:`. "
                + suggest(entry, self._catalog.classes)
            )
        return self._classes_of(type(str(entry), (ForeignEvent,), {"message_name": entry}))

    def _note(self, event: str, handler: str, queue: str, to: ResourceConfig | None = None) -> None:
        onward = {"sync_queue": to.queue_group, "target": to.target} if to else {}
        blank = {"sync_queue": "-", "target": "-"}
        self._event_map.append(
            {"event": event, "publisher": handler, "queue": queue} | blank | onward
        )

    def build(self, sources: Mapping[str, Source]) -> Publishing:
        config, targets = self._config, self._targets()
        pipelines, installer = {}, None
        queues = list(
            dict.fromkeys([*self._queues, *(q for it in self._queues_of.values() for q in it)])
        )
        if queues:
            home = cast(
                SqlTransport, sources[OUTBOX if OUTBOX in sources else DEFAULT_QUEUE].transport
            )
            destinations = {}
            for name in queues:
                with self._settings.at("transports", name):
                    destinations[name] = self._reach(name, sources, home)
            for name, resource in self._resources.items():
                ignored = config.watched[resource.table].ignore if resource.table else ()
                senders = sources[resource.queue].sender, sources[resource.queue_group].sender
                source = SourceTable(resource.table, ignored)
                pipelines[name] = Pipeline(
                    name, resource, home.database, source, self._publishers[name], senders
                )
            by_table = {t: [destinations[q] for q in self._queues_of[t]] for t in config.watched}
            own = [resource.table for resource in self._resources.values() if resource.table]
            installer = Installer(home.database, config.watched, by_table, home.tables, own)
        senders_by_name = {name: source.sender for name, source in sources.items()}
        synchronizer = Synchronizer(targets, pipelines, senders_by_name)
        self._publishing = Publishing(
            *(config, self._settings.root, pipelines, targets, synchronizer, installer),
            *(queues, self._event_map),
        )
        return self._publishing

    def _targets(self) -> dict[str, Target]:
        targets: dict[str, Target] = {}
        for name, dsn in self._config.targets.items():
            with self._settings.at("publish", "targets", name):
                targets |= {name: open_target(dsn, self._settings.root)} if dsn else {}
        for name, resource in self._config.resources.items():
            with self._settings.at("publish", "resources", name, "target"):
                target = targets.get(require_known("target", resource.target, self._config.targets))
                if target and resource.mappings and not target.supports_mappings:
                    raise ConfigError(
                        "A search index is searched by its fields. Remove `mappings`."
                    )
        return targets

    def _reach(self, name: str, sources: Mapping[str, Source], home: SqlTransport) -> Destination:
        """We write in a transaction, so a queue on another broker is reached by an outbox."""
        source = sources[name]
        sender, topology = source.sender, source.transport.topology
        serializer = sender.bare_serializer
        carries_events = any(name in queues for queues in self._queues_of.values())
        if carries_events and not (
            isinstance(serializer, SymfonySerializer)
            and len(topology.queues) == 1
            and not topology.is_selective
        ):
            raise ConfigError(
                f"Triggers write to '{name}', so it needs one queue, no topic or direct exchange, "
                f"and `serializer: {SYMFONY_FORMAT}`."
            )
        if sender.first_stop.transport.address != home.address:
            if OUTBOX not in sources:
                raise ConfigError(
                    f"Name '{name}' as a resource's queue, or move it to the database."
                )
            sender.outbox, sources[OUTBOX].is_outbox = sources[OUTBOX].sender, True
        queue = next(iter(sender.first_stop.transport.topology.queues), "")
        return Destination(home, queue, name if sender.outbox else None)

    def _publisher_function(self, name: str) -> Callable[..., None]:
        return self._publishing.pipelines[name].handle

    def _sync_function(self) -> Callable[..., None]:
        return self._publishing.synchronizer.handle

    def _request_function(self) -> Callable[..., None]:
        return self._publishing.handle_request


def _ignoring() -> Callable[..., None]:
    return lambda event: None


def _has_id(message_class: type) -> bool:
    fields = getattr(message_class, "model_fields", None) or getattr(
        message_class, "__dataclass_fields__", ()
    )
    return "id" in fields or hasattr(message_class, "id")
