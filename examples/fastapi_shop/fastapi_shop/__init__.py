"""Stores an order and its event in one transaction."""
