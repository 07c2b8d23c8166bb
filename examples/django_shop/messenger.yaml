parameters:
  env(MESSENGER_TRANSPORT_DSN): sqlite:///broker.db

messenger:
  subscribers: [django_shop.messages]
  transports:
    outbox: doctrine://default?queue_name=outbox   # Django's default database
    orders: {dsn: '%env(MESSENGER_TRANSPORT_DSN)%', outbox: outbox}
  routing:
    'shop.*': orders
  consumers:
    shop: {transports: [outbox, orders]}
