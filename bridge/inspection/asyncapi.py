"""One service's contract as an AsyncAPI 3 document."""

import re
from inspect import cleandoc
from typing import Any
from urllib.parse import urlsplit

from bridge import headers as names
from bridge.inspection.contract import Contract, Inlet
from bridge.messages import NamedMessage
from bridge.messenger import Messenger
from bridge.serializer import BridgeSerializer
from bridge.worker.source import Source

Node = dict[str, Any]

_SCHEMAS = "#/components/schemas/"


class AsyncApi:
    def __init__(self, messenger: Messenger, title: str, version: str) -> None:
        self._messenger = messenger
        self._contract = contract = Contract(messenger)
        self._components: Node = {"messages": {}, "schemas": {}}
        self.document: Node = {
            "asyncapi": "3.0.0",
            "info": {"title": title, "version": version},
            "defaultContentType": "application/json",
            "servers": {},
            "channels": {},
            "operations": {},
            "components": self._components,
        }
        for message_class, source in contract.sent():
            self._add_sending(message_class, source)
        for inlet in contract.inlets():
            self._add_receiving(inlet)

    def _add_sending(self, message_class: type[NamedMessage], source: Source) -> None:
        outlet = self._contract.outlet(message_class, source)
        name = _identifier(f"{source.name}.{outlet.message}")
        address = outlet.routing_keys[0] or outlet.exchange or outlet.queues[0]
        binding: Node = {"is": "queue", "queue": {"name": address, "durable": True}}
        if outlet.exchange:
            exchange = {"name": outlet.exchange, "type": outlet.exchange_type, "durable": True}
            binding = {"is": "routingKey", "exchange": exchange}
        channel: Node = {"address": address if len(outlet.routing_keys) == 1 else None}
        if outlet.exchange:
            channel["description"] = f"The {outlet.exchange_type} exchange `{outlet.exchange}`."
        self._add("send", name, channel, binding, source, [message_class])

    def _add_receiving(self, inlet: Inlet) -> None:
        channel: Node = {"address": inlet.queue}
        if inlet.exchange:
            keys = ", ".join(f"`{key}`" for key in inlet.binding_keys) or "no key"
            channel["description"] = f"Bound to the exchange `{inlet.exchange}` with {keys}."
            channel["x-binding-keys"] = inlet.binding_keys
        known = dict.fromkeys(self._messenger.catalog.classes.values())
        handled = [it for it in known if self._contract.is_handled(it, inlet.transport)]
        source = self._messenger.source(inlet.transport)
        # Senders choose the keys, so those that we would choose ourselves are only a hint.
        likely = [it for it in handled if inlet.takes(self._contract.outlet(it, source))]
        binding = {"is": "queue", "queue": {"name": inlet.queue, "durable": True}}
        name = _identifier(f"{inlet.transport}.{inlet.queue}")
        self._add("receive", name, channel, binding, source, likely or handled)

    def _add(
        self,
        action: str,
        name: str,
        channel: Node,
        amqp_binding: Node,
        source: Source,
        classes: list[type[NamedMessage]],
    ) -> None:
        messages = [self._message(it, source) for it in classes]
        channel["messages"] = {it: {"$ref": f"#/components/messages/{it}"} for it in messages}
        url = urlsplit(source.transport.address)
        server = {"host": url.netloc or "localhost", "protocol": url.scheme}
        self.document["servers"][_identifier(source.name)] = server
        channel["servers"] = [{"$ref": f"#/servers/{_identifier(source.name)}"}]
        if url.scheme.startswith("amqp"):
            channel["bindings"] = {"amqp": amqp_binding}
        self.document["channels"][name] = channel
        self.document["operations"][f"{action}.{name}"] = {
            "action": action,
            "channel": {"$ref": f"#/channels/{name}"},
            "messages": [{"$ref": f"#/channels/{name}/messages/{it}"} for it in messages],
        }

    def _message(self, message_class: type[NamedMessage], source: Source) -> str:
        codec = self._contract.codec(message_class)
        name = _identifier(codec.name)
        schema = codec.json_schema("serialization", f"{_SCHEMAS}{name}.{{model}}")
        inner = {f"{name}.{title}": it for title, it in schema.pop("$defs", {}).items()}
        self._components["schemas"] |= _as_asyncapi({name: schema} | inner)
        payload: Node = {"$ref": _SCHEMAS + name}
        headers: Node = {
            names.MESSAGE_ID: {"type": "string"},
            names.CORRELATION_ID: {"type": "string"},
            names.CAUSATION_ID: {"type": "string"},
        }
        if isinstance(source.sender.bare_serializer, BridgeSerializer):
            name += ".wrapped"
            text = {"type": "string", "contentMediaType": "application/json"}
            fields = {"type": {"const": codec.name}, "payload": text | {"contentSchema": payload}}
            payload = {"type": "object", "properties": fields, "required": list(fields)}
        else:
            headers[names.TYPE] = {"const": codec.php_class or codec.name}
        message = {
            "name": codec.name,
            "title": message_class.__name__,
            "headers": {"type": "object", "properties": headers},
            "correlationId": {"location": f"$message.header#/{names.CORRELATION_ID}"},
            "payload": payload,
        }
        # A dataclass without a docstring gets its signature as one.
        if (doc := message_class.__doc__) and not doc.startswith(f"{message_class.__name__}("):
            message["description"] = cleandoc(doc)
        self._components["messages"][name] = message
        return name


def _as_asyncapi(schema: Any) -> Any:
    """AsyncAPI's schemas are those of draft 7, where a discriminator is a field's name."""
    if isinstance(schema, list):
        return [_as_asyncapi(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {key: _as_asyncapi(value) for key, value in schema.items()}
    if isinstance(converted.get("prefixItems"), list):
        converted["items"] = converted.pop("prefixItems")
    if "oneOf" in converted:
        converted.pop("discriminator", None)
    return converted


def _identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", lambda it: f"_{ord(it[0]):x}", name)
