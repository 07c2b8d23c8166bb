"""Reads functions and classes into `Handler` descriptions."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from bridge.errors import ConfigError
from bridge.handlers.declaration import HandlerOptions, Subscriber, marks_of
from bridge.messages import is_message_class
from bridge.text import qualified_name


@dataclass(eq=False)
class Handler:
    name: str
    #: Or a name with wildcards, until `Subscribers` has replaced it by the classes that match.
    message_class: Any
    options: HandlerOptions
    is_async: bool
    #: The parameters after the message that have no default, with their types.
    needs: dict[str, Any]
    load: Callable[[], Callable[..., Any]]

    @cached_property
    def function(self) -> Callable[..., Any]:
        """Built on first use, so that a process that only publishes builds no subscriber."""
        return self.load()


def declares_handlers(candidate: object) -> bool:
    if not isinstance(candidate, type):
        return inspect.isfunction(candidate) and bool(marks_of(candidate))
    if inspect.isabstract(candidate):
        return False
    return next(_declarations(candidate), None) is not None


def handlers_of_function(
    function: Callable[..., Any], extra_marks: Sequence[HandlerOptions] = ()
) -> Iterator[Handler]:
    name = qualified_name(function)
    for options in (*marks_of(function), *extra_marks) or [HandlerOptions()]:
        yield from _read(name, function, 0, None, options, lambda: function)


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
            f"The annotations of {qualified_name(function)} cannot be read: {error}. Import that "
            "name at the top of the module, outside `if TYPE_CHECKING`."
        ) from error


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
    entries = list(owner.handled_messages())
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
    first, *others = parameters
    hints = type_hints(function) if others or message_class is None else {}
    needs = {
        parameter.name: alternatives(hints.get(parameter.name))[0]
        for parameter in others
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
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
