"""Finds, ahead of any dispatch, why messages of a class might not arrive as they were sent."""

from typing import Any

from bridge.errors import UnsupportedMessage
from bridge.serializer.codec import core_schema_of
from bridge.serializer.schemas import Node, _field_names, _walk


def problems_of(message_class: type) -> list[str]:
    """A sentence with the fix for each part of the class that can be refused at dispatch."""
    try:
        schema = core_schema_of(message_class)
    except UnsupportedMessage:
        return []  # It has a marshmallow schema, or cannot be sent at all.
    problems = []

    def inspect(node: Node) -> Any:
        if node["type"] == "union":
            classes = [choice["cls"] for choice in node["choices"] if "cls" in choice]
            shapes = {frozenset(_field_names(member)) for member in classes}
            if len(shapes) < len(classes) and "'literal'" not in repr(node):
                union = " | ".join(member.__name__ for member in classes)
                problems.append(
                    f"{message_class.__name__} holds {union}, which look alike in JSON. "
                    "Give each class a Literal tag."
                )
        return node

    _walk(schema, inspect)
    return problems
