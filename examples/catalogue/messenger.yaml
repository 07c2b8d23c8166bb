parameters:
  env(DATABASE_URL): sqlite:///../var/catalogue.db
  env(STORAGE_DSN): sqlite:///../var/storage.db   # or redis://localhost:6379

framework:
  messenger:
    connections: {default: '%env(DATABASE_URL)%'}

    importers:
      products:
        source: products.csv
        writer: {table: product, key: [sku]}
        transport: import.product   # Without this line, the import is direct.

    publish:
      entities:
        product_name: ~
        # Shoppers see only whether a product is in stock, so other changes raise no event.
        stock: [{column: quantity, operator: '===', value: 0}]
      targets:
        storage: '%env(STORAGE_DSN)%'
      resources:
        product:
          table: product
          target: storage
          publisher: catalogue.publishers.ProductPublisher
          mappings: [sku]
        # No publisher: the row is the document.
        translation:
          table: translation
          target: storage
          locale: true
          key_suffix_column: glossary_key

# With APP_ENV=split, sync messages go to RabbitMQ, and ../storefront applies them.
when@split:
  framework:
    messenger:
      transports:
        publish.sync:
          dsn: '%env(MESSENGER_TRANSPORT_DSN)%'
          options:
            exchange: {name: catalogue, type: topic}
      publish:
        targets: {storage: ~}
