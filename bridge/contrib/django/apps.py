from typing import Any

from django.apps import AppConfig
from django.core import checks

from bridge.contrib.django.project import get_messenger
from bridge.errors import ConfigError


class MessengerConfig(AppConfig):
    name = "bridge.contrib.django"
    label = "messenger"

    def ready(self) -> None:
        checks.register(check_configuration)


def check_configuration(**_: Any) -> list[checks.CheckMessage]:
    try:
        get_messenger()
    except ConfigError as error:
        return [checks.Error(str(error), id="messenger.E001")]
    return []
