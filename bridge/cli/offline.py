"""Loads a service for commands that never connect."""

import os
import re
import sys
from functools import cache
from pathlib import Path

from bridge.config.tree import ConfigTree
from bridge.errors import ConfigError
from bridge.messenger import Messenger
from bridge.text import describe

_SETTINGS = re.compile(r"""DJANGO_SETTINGS_MODULE["'],\s*["']([\w.]+)""")


@cache
def open_offline(path: Path) -> Messenger:
    tree = ConfigTree.from_file(path)
    if (manage := tree.root / "manage.py").is_file():
        _set_up_django(manage, tree)
    tree.do_without_brokers()
    return Messenger(tree)


def _set_up_django(manage: Path, tree: ConfigTree) -> None:
    """Handlers import models, which needs the settings that manage.py names."""
    named = _SETTINGS.search(manage.read_text("utf-8"))
    if not named:
        return
    sys.path.insert(0, str(manage.parent))
    os.environ["DJANGO_SETTINGS_MODULE"] = named[1]
    try:
        import django

        django.setup()
    except Exception as error:
        raise ConfigError(f"Django cannot start with {named[1]}: {describe(error)}") from error
    from bridge.contrib.django.project import add_databases

    add_databases(tree)
