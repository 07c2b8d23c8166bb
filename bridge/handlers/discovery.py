"""Reads functions and classes into `Handler` descriptions."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from bridge.errors import ConfigError
from bridge.handlers.declaration import HandlerOptions, Subscriber, marks_of
from bridge.messages import is_message_class
from bridge.text import qualified_name

SESSION_CLASSES = ("sqlalchemy.orm.session.Session", "sqlalchemy.ext.asyncio.session.AsyncSession")
_ALWAYS_GIVEN = ("bridge.envelope.Envelope", "bridge.bus.MessageBus", *SESSION_CLASSES)


@dataclass(eq=False)
class Handler:
    name: str
    #: Or a name with wildcards, until `Subscribers` has replaced it by the classes that match.
    message_class: Any
    options: HandlerOptions
    is_async: bool
    #: The parameters after the message that we fill in, with their types.
    needs: dict[str, Any]
    load: Callable[[], Callable[..., Any]]

    @property
    def takes_session(self) -> bool:
        return any(map(is_session_class, self.needs.values()))

    @cached_property
    def function(self) -> Callable[..., Any]:
        """Built on first use, so that a process that only publishes builds no subscriber."""
        return self.load()


def is_session_class(kind: Any) -> bool:
    return isinstance(kind, type) and qualified_name(kind) in SESSION_CLASSES


def declares_handlers(candidate: object) -> bool:
    if not isinstance(candidate, type):
        return callable(candidate) and bool(marks_of(candidate))
    if inspect.isabstract(candidate):
        return False
    return next(_declarations(candidate), None) is not None


def handlers_of_function(function: Callable[..., Any]) -> Iterator[Handler]:
    declared = inspect.unwrap(function)
    name = qualified_name(declared)
    for options in marks_of(function) or [HandlerOptions()]:
        yield from _read(
            name,
            function if inspect.isroutine(function) else declared,
            0,
            None,
            options,
            lambda: function,
        )


def handlers_of_class(
    owner: type,
    instance: Callable[[], object],
    extra_marks: Sequence[HandlerOptions] = (),
    title: str | None = None,
) -> Iterator[Handler]:
    """`extra_marks` come from service tags, and `title` tells services of one class apart."""
    title = title or qualified_name(owner)
    declared = [*_declarations(owner), *((None, mark.method, mark) for mark in extra_marks)]
    for message_class, method_name, options in declared or [(None, None, HandlerOptions())]:
        attribute = method_name or "__call__"
        if not any(attribute in vars(base) for base in owner.__mro__):
            raise ConfigError(
                f"{title} has no method {attribute}. Add it, or name another with the "
                "'method' option."
            )
        takes_self = inspect.isfunction(inspect.getattr_static(owner, attribute))

        def load(attribute: str = attribute) -> Any:
            return getattr(instance(), attribute)

        name = f"{title}.{method_name}" if method_name else title
        yield from _read(name, getattr(owner, attribute), takes_self, message_class, options, load)


def type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_type_hints(function)
    except NameError as error:
        raise ConfigError(
            f"The annotations of {qualified_name(function)} cannot be read: {error}. Define or "
            "import that name at the top level of the module, outside `if TYPE_CHECKING`."
        ) from error
    except TypeError:
        raise ConfigError(f"{function!r} has no annotations. Wrap it in a function.") from None


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union other than None, or else the annotation itself."""
    if get_origin(annotation) in (Union, UnionType):
        return [member for member in get_args(annotation) if member is not NoneType]
    return [annotation]


def _declarations(owner: type) -> Iterator[tuple[Any, str | None, HandlerOptions]]:
    """(message class if stated, method, options) for each way in which a class declares one."""
    marked = [(options.method, options) for options in marks_of(owner)]
    for name, method in inspect.getmembers_static(owner):
        if isinstance(method, staticmethod | classmethod) and not marks_of(method):
            method = method.__func__
        if inspect.isroutine(method):
            marked += [(None if name == "__call__" else name, mark) for mark in marks_of(method)]
    for method_name, options in marked:
        yield None, method_name, options
    if not issubclass(owner, Subscriber):
        return
    if inspect.isfunction(declared := inspect.getattr_static(owner, "handled_messages")):
        raise ConfigError(f"Put @classmethod above {qualified_name(declared)}.")
    given_entries = owner.handled_messages()
    entries = list(given_entries.items() if isinstance(given_entries, Mapping) else given_entries)
    for entry in entries:
        message_class, given = entry if isinstance(entry, tuple) else (entry, {})
        options = HandlerOptions.parse(given, qualified_name(owner))
        yield message_class, options.method, options
    if not entries and not marked and any("__call__" in vars(base) for base in owner.__mro__):
        yield None, None, HandlerOptions()


def _read(
    name: str,
    function: Callable[..., Any],
    skipped: int,
    message_class: type | None,
    options: HandlerOptions,
    load: Callable[[], Callable[..., Any]],
) -> Iterator[Handler]:
    parameters = list(inspect.signature(function).parameters.values())[skipped:]
    if not parameters:
        raise ConfigError(f"The handler {name} must take the message as its first parameter.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(f"The handler {name} has a `yield`, so calling it would not run it.")
    first, *others = parameters
    hints = type_hints(function) if others or message_class is None else {}
    needs = {}
    for parameter in others:
        kind = alternatives(hints.get(parameter.name))[0]
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_ours = isinstance(kind, type) and qualified_name(kind) in _ALWAYS_GIVEN
        if (parameter.default is parameter.empty or is_ours) and not is_variadic:
            needs[parameter.name] = kind
    accepted = message_class or hints.get(first.name)
    if message_class is None and options.batch_size:
        accepted = next(iter(get_args(accepted)), None) if get_origin(accepted) else None
    for member in alternatives(accepted):
        if not is_message_class(member) and not (message_class and isinstance(member, str)):
            example = "list[OrderPlaced]" if options.batch_size else "OrderPlaced"
            raise ConfigError(
                f"The handler {name} does not say which message it handles. Annotate "
                f"'{first.name}' with a NamedMessage class, as in `{first.name}: {example}`. "
                "Lists are for handlers with a batch_size."
            )
        yield Handler(name, member, options, inspect.iscoroutinefunction(function), needs, load)
