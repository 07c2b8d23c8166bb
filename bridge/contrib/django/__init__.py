"""Add "bridge.contrib.django" to INSTALLED_APPS, and send through `get_messenger()`."""

from bridge.contrib.django.project import get_messenger

__all__ = ["get_messenger"]
