"""Queues in Symfony's `messenger_messages` table, on SQLite, PostgreSQL and MySQL."""
