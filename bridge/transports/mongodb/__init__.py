"""Queues in a MongoDB collection."""
