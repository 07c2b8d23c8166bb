"""Consuming: takes messages from transports, runs their handlers, and settles each one."""
