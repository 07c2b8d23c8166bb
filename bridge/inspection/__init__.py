"""What can be said about services: from their configuration, their classes and their queues."""
