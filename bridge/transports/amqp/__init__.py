"""RabbitMQ, through kombu and py-amqp."""
