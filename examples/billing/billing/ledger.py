from bridge import UnrecoverableError


class Ledger:
    def __init__(self, currencies: list[str]) -> None:
        self._currencies = currencies
        self._has_exchange_rates = False

    def book(self, order_id: int, currency: str) -> str:
        """The invoice number. It depends only on the order, so a redelivery does no harm."""
        if currency not in self._currencies:
            raise UnrecoverableError(f"we do not invoice in {currency}")
        if currency != "PLN" and not self._has_exchange_rates:
            # Stands in for a remote service that fails once.
            self._has_exchange_rates = True
            raise TimeoutError("the exchange rates did not arrive")
        return f"INV-{order_id:04}"
