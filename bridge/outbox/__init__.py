"""Messages and database changes that succeed or fail together."""
