"""Database triggers that turn every change into an entity event."""
