"""Runs the code in the README and in docs/."""

import ast
import asyncio
import re
import shlex
from typing import NamedTuple

import jsonschema
import pytest
import typer
import yaml
from sqlalchemy import create_engine

from bridge import Messenger
from bridge.cli import app
from bridge.config.json_schema import json_schema
from bridge.config.schema import MessengerConfig
from tests.support import docs_context
from tests.support.projects import ROOT, run, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: These pages build one project, step by step.
STORY = ["tutorial.md", "testing.md", "contracts.md"]
_BLOCK = re.compile(r"(?:(Write|Add to) `([^`]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


class Block(NamedTuple):
    page: str
    action: str
    path: str
    language: str
    text: str


BLOCKS = [Block(it.name, *found) for it in PAGES for found in _BLOCK.findall(it.read_text())]


def fragments(language):
    blocks = [it for it in BLOCKS if it.language == language and it.page not in STORY]
    blocks = [it for it in blocks if not it.path and it.page != "README.md"]
    return pytest.mark.parametrize("block", blocks, ids=lambda block: block.page)


def follow(pages, folder):
    """Write the files and run the commands. A `text` or `mermaid` block is their output."""
    exports, output, commands = "", "", 0
    for block in (it for page in pages for it in BLOCKS if it.page == page):
        if block.path:
            before = (folder / block.path).read_text() if block.action == "Add to" else ""
            write(folder, {block.path: before + block.text})
        elif block.language == "sh":
            output = run(folder, "sh", "-ec", exports + block.text)
            exports += "".join(re.findall(r"^export .*\n", block.text, re.MULTILINE))
            commands += 1
        elif block.language in ("text", "mermaid"):
            for line in block.text.splitlines():
                assert line in output
    return commands


def test_the_tutorial_and_the_pages_that_go_on_from_it(tmp_path):
    assert follow(STORY, tmp_path) == 7
    assert "shop.order.placed" in (tmp_path / "asyncapi.yaml").read_text()


def test_the_project_in_the_readme(tmp_path):
    assert follow(["README.md"], tmp_path) == 1


@fragments("python")
def test_python_fragments_run(block, tmp_path, servers, monkeypatch):
    text = block.text
    if "localhost:6379" in text:
        text = text.replace("redis://localhost:6379", servers("redis").dsn)
    monkeypatch.chdir(write(tmp_path, {"config/messenger.yaml": docs_context.CONFIG}))
    code = compile(text, block.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    engine = create_engine(f"sqlite:///{tmp_path}/app.db")
    docs_context.Order.metadata.create_all(engine)

    with Messenger.from_yaml("config/messenger.yaml") as messenger:
        messenger.publishing.setup()
        session = docs_context.Session(engine)
        names = {"bus": messenger.bus(), "engine": engine, "session": session}
        names |= {"order": docs_context.Order(id=1)} if "session.add(order)" in text else {}
        if coroutine := eval(code, vars(docs_context) | names):
            asyncio.run(coroutine)


@fragments("yaml")
def test_yaml_fragments_fit_the_schema(block):
    data = yaml.safe_load(block.text)
    first = next(iter(data))
    if first == "spec":  # Kubernetes
        _parse(data["spec"]["containers"][0]["command"][1:])
        return
    homes = {"retry_strategy": ["transports", "a"], "entities": ["publish"]}
    path = homes.get(first, ["importers", "a"] if first == "steps" else [])
    for key in reversed(
        ["messenger", *path] if path or first in MessengerConfig.model_fields else []
    ):
        data = {key: data}

    jsonschema.validate(data, json_schema())


@fragments("sh")
def test_commands_in_fragments_exist(block):
    for line in block.text.splitlines():
        words = shlex.split(line, comments=True)
        assert words[0] in ("messenger", "make")
        if words[0] == "messenger":
            _parse(words[1:])


def _parse(arguments):
    group = typer.main.get_command(app)
    context = group.make_context("messenger", list(arguments))
    group.get_command(context, arguments[0]).make_context(arguments[0], arguments[1:], context)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in titles]
