"""Builds the `importers:` section."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from bridge.config.dotted_paths import import_object
from bridge.config.loading import Settings
from bridge.config.services import Services
from bridge.errors import ConfigError, UnrecoverableError
from bridge.handlers.declaration import HandlerOptions
from bridge.handlers.discovery import Handler
from bridge.importer.chunks import Chunk
from bridge.importer.importer import Importer
from bridge.importer.schemas import users_schema
from bridge.importer.settings import ImporterConfig
from bridge.importer.storing import Step
from bridge.importer.writers import Writer
from bridge.publish import events_disabled
from bridge.serializer import MessageCatalog
from bridge.text import printable, qualified_name, suggest


def build_importers(
    settings: Settings, services: Services, catalog: MessageCatalog
) -> tuple[dict[str, Importer], list[Handler]]:
    """The importers in their declared order, and the handler that reads their queues."""
    importers = {}
    for name, entry in settings.messenger.importers.items():
        with settings.at("importers", name):
            importers[name] = _importer(name, ImporterConfig.parse(entry), settings, services)

    def handle(chunk: Chunk) -> None:
        if chunk.importer not in importers:
            name = printable(chunk.importer)
            raise UnrecoverableError(f"There is no importer '{name}'. {suggest(name, importers)}")
        importers[chunk.importer].handle(chunk)

    catalog.add(Chunk)
    return importers, [Handler("import.rows", Chunk, HandlerOptions(), False, {}, lambda: handle)]


def _importer(
    name: str, config: ImporterConfig, settings: Settings, services: Services
) -> Importer:
    writer = config.writer
    if bool(writer.table) == bool(writer.service) or (writer.table and not writer.key):
        raise ConfigError(
            "Write `{table: NAME, key: [COLUMN]}`, or name a service.", path=["writer"]
        )
    if config.transport:
        settings.provide_queue(config.transport, config.connection)
    with settings.at("importers", name, "schema"):
        schema = users_schema(import_object(config.schema_)) if config.schema_ else None
    for index, step in enumerate(config.steps):
        with settings.at("importers", name, "steps", index):
            services.class_and_provider(*_with_arguments(step))
    # Without `publish:`, there are no triggers to turn off.
    disable = events_disabled if settings.messenger.publish else None
    build_parts = partial(_parts, name, config, settings, services)
    database = settings.open_database(config.connection)
    return Importer(name, config, database, schema, build_parts, disable)


def _parts(
    name: str, config: ImporterConfig, settings: Settings, services: Services
) -> tuple[Sequence[Step], Writer | None]:
    with settings.at("importers", name, "steps"):
        steps = [services.find(*_with_arguments(step)) for step in config.steps]
        for step in steps:
            if not callable(step):
                raise ConfigError(f"{qualified_name(step)} is no step. It needs __call__(row).")
    with settings.at("importers", name, "writer"):
        writer = config.writer.service and services.find(config.writer.service)
        if writer and not callable(getattr(writer, "write", None)):
            raise ConfigError(f"{qualified_name(writer)} needs a method write(rows, connection).")
    return steps, writer


def _with_arguments(step: Any) -> tuple[Any, Any]:
    """A step is a name, or `{name: arguments}`."""
    return next(iter(step.items())) if isinstance(step, Mapping) and step else (step, None)
