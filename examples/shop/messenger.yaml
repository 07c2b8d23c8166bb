parameters:
  locale: pl
  env(MESSENGER_TRANSPORT_DSN): sqlite:///../var/broker.db

framework:
  messenger:
    routing_key_prefix: '%locale%'
    subscribers: [shop.subscribers]

    default_bus: shared.message.bus
    buses:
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
        options:
          exchange: {name: events, type: topic}
          queues:
            shop: {binding_keys: ['%locale%.billing.invoice.*']}

    routing:
      shop.messages.OrderPlaced: shared
      # The shop mails its own receipts. Remove that handler, and they go to the exchange instead.
      shop.messages.ReceiptRequested: {senders: [shared], only_unhandled: true}
