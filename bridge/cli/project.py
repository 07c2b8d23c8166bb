"""Commands that help to start and to edit a project."""

import json
import keyword
import sys
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated

import typer
from typer import Argument, Option

from bridge.cli.output import print_json
from bridge.errors import ConfigError

commands = typer.Typer()

_TEMPLATES = {
    "config/messenger.yaml": "messenger.yaml",
    "$name/messages.py": "messages.py.txt",
    "$name/handlers.py": "handlers.py.txt",
    "tests/test_handlers.py": "test_handlers.py.txt",
}
#: A project may have these already, and then keeps its own.
_IF_MISSING = {
    "$name/__init__.py": "",
    "conftest.py": "# With this file here, pytest can import the project.\n",
    ".gitignore": "var/\n.env.local\n.env.*.local\n__pycache__/\n",
}


@commands.command()
def init(
    folder: Annotated[Path, Argument(help="Where to write it.")] = Path(),
    name: Annotated[str, Option(help="The service's package, queue and message prefix.")] = "app",
) -> None:
    """Write a small working project."""
    from bridge.config.json_schema import json_schema

    is_taken = keyword.iskeyword(name) or name in {*sys.stdlib_module_names, "bridge", "tests"}
    if not name.isidentifier() or not name.isascii() or not name.islower() or is_taken:
        raise ConfigError(f"'{name}' cannot name a package. Give a --name such as billing.")

    def filled(texts: dict[str, str]) -> dict[Path, str]:
        return {
            folder / Template(path).substitute(name=name): Template(text).substitute(name=name)
            for path, text in texts.items()
        }

    templates = files("bridge.cli") / "template"
    needed = filled({path: (templates / it).read_text("utf-8") for path, it in _TEMPLATES.items()})
    needed[folder / "config/messenger.schema.json"] = json.dumps(json_schema(), indent=1) + "\n"
    if existing := [str(path) for path in needed if path.exists()]:
        raise ConfigError(f"Nothing was written, as it would replace {', '.join(existing)}.")
    for path, text in (needed | filled(_IF_MISSING)).items():
        if not path.exists():
            _write(path, text)
    steps = [f"cd {folder}"] if folder != Path() else []
    steps += ["messenger setup-transports"]
    steps += [f"""messenger dispatch {name}.greeting.sent '{{"recipient": "world"}}'"""]
    print("\nTry it:", *steps, "messenger consume --until-empty", "pytest", sep="\n  ")


@commands.command()
def schema() -> None:
    """Print the JSON Schema of messenger.yaml, for editors."""
    from bridge.config.json_schema import json_schema

    print_json(json_schema())


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    print(f"Wrote {path}")
