# A working configuration to start from. Try `messenger debug` and `messenger stats`.
# Every key is described in docs/configuration.md.

parameters:
  # The default for the variable. Set it to amqp://..., redis://... or another broker's DSN.
  env(MESSENGER_TRANSPORT_DSN): sqlite:///var/broker.db

framework:
  messenger:
    # Modules, packages or classes with handlers. The project root is importable.
    subscribers: []

    default_bus: command.bus
    buses:
      command.bus: ~
      shared.message.bus:
        # An event need not have a handler in the service that sends it.
        default_middleware: allow_no_handlers
        middleware: [messenger.bridge.middleware.routing_key]

    transports:
      # A topic exchange without queues only publishes.
      shared:
        dsn: '%env(MESSENGER_TRANSPORT_DSN)%'
        serializer: messenger.bridge.serializer
        options:
          exchange: {name: events, type: topic}

      # This service's queue on that exchange. Failures are kept in app.error.
      incoming:
        dsn: '%env(MESSENGER_TRANSPORT_DSN)%'
        serializer: messenger.bridge.serializer
        bus: shared.message.bus
        retry_strategy: {max_retries: 3, delay: 1000, multiplier: 2}
        options:
          exchange: {name: events, type: topic}
          queues:
            app: {binding_keys: ['shop.order.*']}

    # A class, a base class, a message name, 'prefix.*' or '*'.
    # routing:
    #   'app.*': shared

    # What `messenger run` keeps running.
    consumers:
      app: {transports: [incoming], processes: 2}

# Applies only when APP_ENV=test.
when@test:
  parameters:
    env(MESSENGER_TRANSPORT_DSN): in-memory://
