"""Reads one YAML file into plain data, remembering the line of every key."""

import re
from pathlib import Path
from typing import Any

import yaml

from bridge.errors import ConfigError

KeyPath = tuple[str | int, ...]

_MAX_BYTES = 2 * 1024 * 1024
_MAX_VALUES = 100_000
_MAX_DEPTH = 40
# As in Symfony and YAML 1.2: `no` is a locale, and `010` and `12:30` are text.
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9]\d*)\.\d+")
_NO_BREAK_FIX = "The file has non-breaking spaces. Replace them by plain ones."
_FIXES = {
    "'\\t'": "Indent with spaces, not tabs.",
    "'`'": "Remove the ``` lines around it.",
    "'%'": "Put quotes around a value that starts with %.",
    "'@'": "Put quotes around a value that starts with @.",
    "alias": "Put quotes around a value that starts with *.",
    "escape": "Use single quotes around a value with backslashes.",
    "quoted scalar": "Close the quote.",
    "flow": "Close the bracket, and quote any item with %, @, * or ': ' in it.",
    "single document": "Remove the second '---'.",
}


class _Decimal(float):
    """Prints as it was typed, since `1.10` may be meant as a routing key or a version."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class _Loader(yaml.SafeLoader):
    def fetch_flow_collection_start(self, token_class: Any) -> None:
        """The scanner's work grows with the square of the open brackets."""
        if self.flow_level > _MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(token_class)


class YamlFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = 0
        #: "file:line" for the path of each key and list item.
        self.places: dict[KeyPath, str] = {(): str(path)}
        root = self._compose()
        self.data = {} if root is None else self._convert(root, ())

    def _compose(self) -> yaml.Node | None:
        try:
            with self._path.open("rb") as file:
                content = file.read(_MAX_BYTES + 1)
            if len(content) > _MAX_BYTES:
                raise ConfigError("The file passes 2 MiB. Split it up.", where=str(self._path))
            node: yaml.Node | None = yaml.compose(content, _Loader)
        except OSError as error:
            raise ConfigError(f"Cannot read {self._path}: {error.strerror}.") from None
        except yaml.MarkedYAMLError as error:
            # The error's own text quotes the line, and that may hold a password.
            raise self._syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            line = content[: error.position].count(b"\n") + 1
            problem = "The file is not plain UTF-8 text. Save it as UTF-8."
            raise ConfigError(problem, where=f"{self._path}:{line}") from None
        except RecursionError:
            raise ConfigError("It is nested too deeply.", where=str(self._path)) from None
        return node

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> ConfigError:
        problem = ", ".join(filter(None, (error.context, error.problem)))
        fix = next((fix for sign, fix in _FIXES.items() if sign in problem), None)
        if error.problem_mark and "\xa0" in (error.problem_mark.buffer or ""):
            fix = fix or _NO_BREAK_FIX
        opened_earlier = error.context_mark and ("quoted" in problem or "simple key" in problem)
        mark = error.context_mark if opened_earlier else error.problem_mark
        return ConfigError(
            f"This is not valid YAML ({problem}). "
            + (fix or "Line it up with the keys beside it, and check for a missing ': '."),
            where=f"{self._path}:{mark.line + 1}" if mark else str(self._path),
        )

    def _convert(self, node: yaml.Node, path: KeyPath) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES or len(path) > _MAX_DEPTH:
            raise ConfigError(
                f"It expands past {_MAX_VALUES} values or {_MAX_DEPTH} levels. Use fewer aliases.",
                where=self._place(node),
            )
        if node.tag.startswith("!") or "python/" in node.tag:
            raise ConfigError(
                f"Tags such as {node.tag} are not supported.", where=self._place(node)
            )
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            self.places |= {(*path, n): self._place(item) for n, item in enumerate(node.value)}
            return [self._convert(item, (*path, n)) for n, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        return node.value if node.style else _plain_scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, place = key_node.value, self._place(key_node)
            if not isinstance(key, str):
                raise ConfigError("A key must be plain text. Put it in quotes.", where=place)
            if key in own:
                first = self.places[(*path, key)].rpartition(":")[2]
                problem = f"Duplicate key '{key}', which line {first} has too. Merge the two."
                raise ConfigError(problem, where=place)
            if "\xa0" in key:
                raise ConfigError(_NO_BREAK_FIX, where=place)
            self.places[(*path, key)] = place
            value = self._convert(value_node, (*path, key))
            if key != "<<":
                own[key] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise ConfigError("'<<' takes the alias of a block of keys.", where=place)
                inherited = base | inherited
        return inherited | own

    def _place(self, node: yaml.Node) -> str:
        return f"{self._path}:{node.start_mark.line + 1}"


def _plain_scalar(text: str) -> Any:
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return _Decimal(text) if _DECIMAL.fullmatch(text) else text
