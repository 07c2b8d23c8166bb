import argparse
import sys
from typing import Any

from django.core.management import BaseCommand

from bridge.cli import main
from bridge.cli.session import Host
from bridge.contrib.django.project import config_path, get_messenger


class Command(BaseCommand):
    help = "Run a command of `messenger` in this project, such as `messenger consume --all`."

    def run_from_argv(self, argv: list[str]) -> None:
        """Django has read its own options by now, and would mistake some of ours for them."""
        own = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        own.add_argument("--settings")
        own.add_argument("--pythonpath")
        self.handle(*own.parse_known_args(argv[2:])[1])

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def handle(self, *arguments: str, **_: Any) -> None:
        try:
            command = [sys.executable, sys.argv[0], "messenger"]
            main(arguments, Host(get_messenger, command, config_path()))
        except SystemExit as stop:
            if stop.code:  # Success must not end a program that used call_command.
                raise
