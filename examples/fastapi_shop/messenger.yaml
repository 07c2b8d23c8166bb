parameters:
  env(DATABASE_URL): sqlite:///var/shop.db
  env(MESSENGER_TRANSPORT_DSN): sqlite:///var/broker.db

messenger:
  subscribers: [fastapi_shop.messages]
  connections:
    default: '%env(DATABASE_URL)%'
  transports:
    outbox: doctrine://default?queue_name=outbox
    orders: {dsn: '%env(MESSENGER_TRANSPORT_DSN)%', outbox: outbox}
  routing:
    'shop.*': orders
