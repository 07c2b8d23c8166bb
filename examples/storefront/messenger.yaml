# Applies the catalogue's sync messages. It has no access to the catalogue's database.

parameters:
  env(STORAGE_DSN): sqlite:///../var/storage.db

framework:
  messenger:
    transports:
      sync:
        dsn: '%env(MESSENGER_TRANSPORT_DSN)%'
        options:
          exchange: {name: catalogue, type: topic}
          queues:
            storefront: {binding_keys: [publish.sync]}
    publish:
      targets:
        storage: '%env(STORAGE_DSN)%'
