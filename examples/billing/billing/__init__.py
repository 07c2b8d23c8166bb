"""Issues an invoice for each order."""
