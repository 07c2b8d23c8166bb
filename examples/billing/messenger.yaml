parameters:
  locale: pl
  env(MESSENGER_TRANSPORT_DSN): sqlite:///../var/broker.db

services:
  # InvoiceSubscriber asks for a Ledger, and is given this one.
  billing.ledger:
    class: billing.ledger.Ledger
    arguments: {currencies: [EUR, PLN]}

framework:
  messenger:
    routing_key_prefix: '%locale%'
    subscribers: [billing.subscribers]

    default_bus: command.bus
    buses:
      command.bus: ~
      shared.message.bus:
        default_middleware: allow_no_handlers
        middleware: [messenger.bridge.middleware.routing_key]

    transports:
      shared:
        dsn: '%env(MESSENGER_TRANSPORT_DSN)%'
        serializer: messenger.bridge.serializer
        options:
          exchange: {name: events, type: topic}
      incoming:
        dsn: '%env(MESSENGER_TRANSPORT_DSN)%'
        serializer: messenger.bridge.serializer
        bus: shared.message.bus
        retry_strategy: {max_retries: 3, delay: 500, multiplier: 2}
        options:
          exchange: {name: events, type: topic}
          queues:
            billing: {binding_keys: ['%locale%.shop.order.*']}

    routing:
      billing.messages.InvoiceIssued: shared
