"""Asks pydantic for the core schema of a message class.

Pydantic takes the fields that `class PriceChanged(Changed[Decimal])` inherits for `Any`, if the
classes are dataclasses. Their real types are filled in here.
"""

import sys
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from bridge.errors import UnsupportedMessage
from bridge.serializer.nodes import Node, fields_under, nodes_in, rewritten, without_default

#: Annotations, by class and field name.
FieldTypes = dict[tuple[type, str], Any]


def core_schema_of(message_class: type) -> Node:
    title = message_class.__qualname__
    if not is_dataclass(message_class) and not issubclass(message_class, BaseModel):
        raise UnsupportedMessage(
            f"{title} cannot be sent. Make it a @dataclass or a NamedModel, or give it a "
            "marshmallow_schema."
        )
    try:
        return _with_inherited_types(message_class)
    except (PydanticUserError, NameError) as error:
        reason = str(error).split(". ")[0].splitlines()[0]
        raise UnsupportedMessage(
            f"{title} cannot be sent: {reason}. Use a type that JSON can carry, or give the "
            "class a marshmallow_schema."
        ) from error


def _generate(annotation: Any) -> Any:
    adapter: TypeAdapter[Any] = TypeAdapter(annotation)
    adapter.rebuild(raise_errors=True)
    return adapter.core_schema


def _with_inherited_types(message_class: type) -> Node:
    schema: Node = _generate(message_class)
    inherited: FieldTypes = {}
    # The types that are filled in may hold further generic classes.
    while (found := _inherited_types_in(schema)).keys() - inherited.keys():
        inherited |= found
        # As members of one tuple, the class and those types share their definitions.
        schema = _generate(tuple.__class_getitem__((message_class, *inherited.values())))
    if not inherited:
        return schema
    root, *members = schema.get("schema", schema)["items_schema"]
    replacements = dict(zip(inherited, members, strict=True))

    def fill_in(node: Node) -> Node:
        if node["type"] == "dataclass":
            for name, field in fields_under(node):
                if replacement := replacements.get((node["cls"], name)):
                    _replace_type(field, rewritten(replacement, fill_in))
        return node

    whole = {**schema, "schema": root} if schema["type"] == "definitions" else root
    filled: Node = rewritten(whole, fill_in)
    return filled


def _replace_type(field: Node, replacement: Node) -> None:
    if without_default(field["schema"])["type"].startswith("function-"):
        return  # The field's own validator would be lost.
    holder = field["schema"] if field["schema"]["type"] == "default" else field
    holder["schema"] = replacement


def _inherited_types_in(schema: Node) -> FieldTypes:
    found: FieldTypes = {}
    for node in nodes_in(schema):
        if node["type"] == "dataclass":
            found |= _inherited_types(node["cls"])
    return found


def _inherited_types(dataclass: Any) -> FieldTypes:
    found: FieldTypes = {}
    for base, arguments in _type_arguments(dataclass, {}).items():
        for name, declared in getattr(base, "__dataclass_fields__", {}).items():
            is_declared_here = name in base.__annotations__
            if is_declared_here and dataclass.__dataclass_fields__[name] is declared:
                generic = get_type_hints(base, include_extras=True)[name]
                concrete = _substitute(generic, arguments)
                if _variables_in(generic) and not _variables_in(concrete):
                    found[dataclass, name] = concrete
    return found


def _type_arguments(child: type, arguments: dict[Any, Any]) -> dict[type, dict[Any, Any]]:
    """For each generic ancestor of a class, what its type variables stand for."""
    found = {}
    for written in vars(child).get("__orig_bases__", child.__bases__):
        base = get_origin(written) or written
        given = [_substitute(_evaluate(one, child), arguments) for one in get_args(written)]
        bound = dict(zip(getattr(base, "__parameters__", ()), given, strict=False))
        if bound:
            found[base] = bound
        if isinstance(base, type):
            found |= _type_arguments(base, bound)
    return found


def _evaluate(argument: Any, child: type) -> Any:
    """Resolves the quoted names in a type argument, as in `class Folder(Node["Folder"])`."""
    holder = SimpleNamespace(__annotations__={"argument": argument})
    module = getattr(sys.modules.get(child.__module__), "__dict__", {})
    try:
        hints = get_type_hints(holder, module, {child.__name__: child}, include_extras=True)
    except NameError:
        return Any  # It is imported only for type checkers.
    return hints["argument"]


def _substitute(annotation: Any, arguments: dict[Any, Any]) -> Any:
    if isinstance(annotation, TypeVar):
        return arguments.get(annotation, annotation)
    if variables := _variables_in(annotation):
        return annotation[tuple(arguments.get(variable, variable) for variable in variables)]
    return annotation


def _variables_in(annotation: Any) -> tuple[Any, ...]:
    if isinstance(annotation, TypeVar):
        return (annotation,)
    if get_origin(annotation):
        return tuple(getattr(annotation, "__parameters__", ()))
    return tuple(getattr(annotation, "__pydantic_generic_metadata__", {}).get("parameters", ()))
