"""Add "bridge.contrib.django" to INSTALLED_APPS, and send through `get_messenger()`."""

from bridge.contrib.django.project import MessengerTestMixin, get_messenger

__all__ = ["MessengerTestMixin", "get_messenger"]
