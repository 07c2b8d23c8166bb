"""From messenger.yaml to validated settings, services and handlers."""
