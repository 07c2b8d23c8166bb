"""Which class a name on the wire stands for. Only classes listed here are ever built."""

from fnmatch import fnmatchcase

from bridge.errors import ConfigError, UnknownMessage, UnsupportedMessage
from bridge.messages import (
    NamedMessage,
    NamedModel,
    declares_name,
    descendants,
    generic_origin,
    has_own_name,
    name_of,
)
from bridge.text import printable, qualified_name, shorten


class MessageCatalog:
    def __init__(self) -> None:
        self.classes: dict[str, type[NamedMessage]] = {}

    def add(self, message_class: type[NamedMessage], *other_names: str) -> None:
        """Map the class's name, and the aliases and PHP class that it declares itself."""
        try:
            names = [name_of(message_class), *other_names]
        except UnsupportedMessage as error:
            raise ConfigError(str(error)) from None
        own = vars(generic_origin(message_class))
        aliases = own.get("message_aliases", ())
        names += [aliases] if isinstance(aliases, str) else aliases
        if php_class := php_class_of(message_class):
            names.append(php_class)
        for name in names:
            known = self.classes.setdefault(name, message_class)
            if known is not message_class:
                raise ConfigError(
                    f"Two classes have the name '{name}': {qualified_name(known)} and "
                    f"{qualified_name(message_class)}. Give one of them another message_name."
                )

    def add_family(self, base: type[NamedMessage]) -> None:
        """Map a class if it has a name, and each subclass that has a name of its own."""
        if base in (NamedMessage, NamedModel):
            return
        named = [member for member in descendants(base) if declares_name(member)]
        # A class that inherits its name is refused, unless it only groups classes that have one.
        if has_own_name(base) or (hasattr(base, "message_name") and not named):
            self.add(base)
        for member in named:
            self.add(member)

    def matching(self, pattern: str) -> list[type[NamedMessage]]:
        """The classes that have a name which a pattern with `*` matches."""
        named = self.classes.items()
        return list(dict.fromkeys(found for name, found in named if fnmatchcase(name, pattern)))

    def find(self, name: str) -> type[NamedMessage]:
        try:
            return self.classes[name]
        except KeyError:
            raise UnknownMessage(
                f"No class is mapped to the message '{printable(shorten(name, 200))}'. Add a "
                "handler for a class with that message_name, alias or php_class, or map it in "
                "the parameter messenger.bridge.subscriber_events_mapping."
            ) from None


def php_class_of(message_class: type[NamedMessage]) -> str | None:
    """A subclass with a name of its own is another message, so it inherits no PHP class."""
    for base in message_class.__mro__:
        if vars(base).get("php_class"):
            return str(vars(base)["php_class"]).lstrip("\\")
        if "message_name" in vars(base):
            break
    return None
