"""How users mark their code as handlers."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, TypeVar, overload

from bridge.errors import ConfigError
from bridge.text import SECOND, AnyDuration, duration_in, qualified_name, suggest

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
        size = options.get("batch_size")
        if size is not None and not (isinstance(size, int) and size > 0):
            raise ConfigError(f"The batch_size of {owner} must be a positive number, not {size!r}.")
        parsed = dict(options)
        if options.get("timeout") is not None:
            parsed["timeout"] = _seconds(options["timeout"], f"The timeout of {owner}")
        if "batch_timeout" in options:
            subject = f"The batch_timeout of {owner}"
            parsed["batch_timeout"] = _seconds(options["batch_timeout"], subject)
            if size is None and parsed["batch_timeout"] != cls.batch_timeout:
                raise ConfigError(f"{subject} needs a batch_size. Add one, or remove the timeout.")
        return cls(**parsed)


def _seconds(duration: Any, subject: str) -> float:
    with suppress(ValueError):
        seconds = duration_in(SECOND, duration)
        if isinstance(seconds, int | float) and seconds > 0:
            return seconds
    raise ConfigError(
        f"{subject} must be a positive number of seconds, or a duration such as '90s', "
        f"not {duration!r}."
    )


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
    batch_timeout: AnyDuration = 1.0,
    timeout: AnyDuration | None = None,
) -> Callable[[Target], Target]: ...
def handler(target: Any = None, /, **options: Any) -> Any:
    """Mark a function, method or class as the handler of what its first parameter accepts."""

    def mark(target: Target) -> Target:
        parsed = HandlerOptions.parse(options, qualified_name(target))
        if parsed.method and inspect.isroutine(target) and parsed.method != target.__name__:
            raise ConfigError(
                f"{qualified_name(target)} is itself what would be called, so remove "
                f"method={parsed.method!r}, or move the decorator to the class."
            )
        setattr(target, _MARK, (*marks_of(target), parsed))
        return target

    return mark if target is None else mark(target)


def marks_of(target: object) -> tuple[HandlerOptions, ...]:
    """The options of each `@handler` on this very function or class."""
    marks: tuple[HandlerOptions, ...] = getattr(target, "__dict__", {}).get(_MARK, ())
    return marks
