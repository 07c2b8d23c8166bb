"""Takes orders, and hears back about their invoices."""
