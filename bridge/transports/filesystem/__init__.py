"""Queues as folders, with a file for each message."""
