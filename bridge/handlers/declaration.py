"""How users mark their code as handlers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar, overload

from bridge.errors import ConfigError
from bridge.text import qualified_name, suggest

Target = TypeVar("Target", bound=Callable[..., Any])

_MARK = "__handler_options__"


@dataclass(frozen=True)
class HandlerOptions:
    bus: str | None = None
    method: str | None = None
    from_transport: str | None = None
    priority: int = 0
    batch_size: int | None = None
    batch_timeout: float = 1.0
    timeout: float | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any], owner: str) -> "HandlerOptions":
        known = [field.name for field in fields(cls)]
        if not isinstance(options, Mapping):
            raise ConfigError(f"The options of {owner} must be a dict, not {options!r}.")
        for name, value in options.items():
            if name not in known:
                raise ConfigError(f"{owner} has no option '{name}'. {suggest(name, known)}")
            if name == "priority" and not isinstance(value, int):
                raise ConfigError(f"The priority of {owner} must be an integer, not {value!r}.")
            if name == "batch_timeout" or (name in ("batch_size", "timeout") and value is not None):
                kind = int if name == "batch_size" else int | float
                if not isinstance(value, kind) or not value > 0:
                    raise ConfigError(
                        f"The {name} of {owner} must be a positive number, not {value!r}."
                    )
        return cls(**options)


class Subscriber:
    """A class that handles messages. Its constructor's arguments come from `services:`."""

    @classmethod
    def handled_messages(cls) -> Iterable[type | str | tuple[type | str, Mapping[str, Any]]]:
        """Yield message classes or names, alone or with options. By default, what `__call__` takes.

        A name may hold `*`, and stands for the known classes that it matches.
        """
        return ()


@overload
def handler(target: Target, /) -> Target: ...
@overload
def handler(
    *,
    bus: str | None = None,
    method: str | None = None,
    from_transport: str | None = None,
    priority: int = 0,
    batch_size: int | None = None,
    batch_timeout: float = 1.0,
    timeout: float | None = None,
) -> Callable[[Target], Target]: ...
def handler(target: Any = None, /, **options: Any) -> Any:
    """Mark a function, method or class as the handler of what its first parameter accepts."""

    def mark(target: Target) -> Target:
        parsed = HandlerOptions.parse(options, qualified_name(target))
        setattr(target, _MARK, (*marks_of(target), parsed))
        return target

    return mark if target is None else mark(target)


def marks_of(target: object) -> tuple[HandlerOptions, ...]:
    """The options of each `@handler` on this very function or class."""
    marks: tuple[HandlerOptions, ...] = getattr(target, "__dict__", {}).get(_MARK, ())
    return marks
