# yaml-language-server: $$schema=messenger.schema.json

parameters:
  # The default for the variable. Set it to amqp://..., redis://... or another broker's DSN.
  env(MESSENGER_TRANSPORT_DSN): sqlite:///var/broker.db

messenger:
  subscribers: [$name.handlers]

  transports:
    # A topic exchange without queues only publishes.
    shared:
      dsn: '%env(MESSENGER_TRANSPORT_DSN)%'
      options:
        exchange: {name: events, type: topic}

    # This service's queue on that exchange. Failures are kept in $name.error.
    incoming:
      dsn: '%env(MESSENGER_TRANSPORT_DSN)%'
      options:
        exchange: {name: events, type: topic}
        queues:
          $name: {binding_keys: ['$name.greeting.*']}

  routing:
    '$name.*': shared
