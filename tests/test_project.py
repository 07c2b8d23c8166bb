"""`init`, the JSON Schema and shell completion."""

import json

import jsonschema
import pytest
import yaml

from bridge.config.json_schema import json_schema
from tests.support.projects import ROOT, run, write


def test_a_new_project_works_by_the_steps_that_init_prints(tmp_path):
    printed = run(tmp_path, "messenger", "init", "new", "--name", "mail")

    output = run(tmp_path, "sh", "-ec", printed.partition("Try it:")[2])

    assert "Hello, world!" in output
    assert "1 passed" in output
    config = tmp_path / "new/config"
    schema = json.loads((config / "messenger.schema.json").read_text())
    jsonschema.validate(yaml.safe_load((config / "messenger.yaml").read_text()), schema)


def test_init_replaces_nothing(tmp_path):
    write(tmp_path, {"app/handlers.py": "mine"})

    assert "app/handlers.py" in run(tmp_path, "messenger", "init", status=2)
    assert [it.name for it in tmp_path.rglob("*.*")] == ["handlers.py"]


@pytest.mark.parametrize("name", ["my-app", "../up", "class", "json", "bridge"])
def test_init_refuses_a_name_that_cannot_be_imported(tmp_path, name):
    assert f"'{name}'" in run(tmp_path, "messenger", "init", "--name", name, status=2)


@pytest.mark.parametrize(
    "path", [ROOT / "config/messenger.yaml", *sorted(ROOT.glob("examples/*/messenger.yaml"))]
)
def test_the_schema_accepts_our_own_files(path):
    jsonschema.Draft7Validator.check_schema(json_schema())
    jsonschema.validate(yaml.safe_load(path.read_text()), json_schema())


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("transports: {a: {dsn: x, options: {lease: 90s, queues: [a, b]}}}", True),
        ("transports: {a: {retry_strategy: {max_retries: '%env(int:N)%'}, inbox: true}}", True),
        ("consumers: {a: {transports: a, memory_limit: 128M}}", True),
        ("subscriber: [app]", False),
        ("transports: {a: {dsn: x, exchange: {name: events}}}", False),
        ("transports: {a: {options: {exchange: {type: topics}}}}", False),
        ("transports: {a: {retry_strategy: {max_retries: many}}}", False),
        ("transports: {a: {options: {queues: {q: {binding_key: k}}}}}", False),
        ("publish: {resources: {product: {tabel: product}}}", False),
        ("importers: {products: {chunk_size: 0}}", False),
    ],
)
def test_the_schema_knows_short_forms_and_mistakes(text, is_valid):
    validator, block = jsonschema.Draft7Validator(json_schema()), yaml.safe_load(text)

    assert validator.is_valid({"messenger": block}) is is_valid
    assert validator.is_valid({"when@dev": {"framework": {"messenger": block}}}) is is_valid


@pytest.mark.parametrize(
    ("line", "expected"),
    [("failed:re", {"failed:retry", "failed:remove"}), ("consume in", {"incoming"})],
)
def test_the_shell_completes_commands_and_transports(line, expected):
    words = {"COMP_WORDS": f"messenger {line}", "COMP_CWORD": str(len(line.split()))}

    offered = run(ROOT, "messenger", _MESSENGER_COMPLETE="complete_bash", **words)

    assert set(offered.split()) == expected
