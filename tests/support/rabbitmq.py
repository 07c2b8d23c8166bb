import pytest


class OnRabbitMq:
    """A base for test classes that reach past the transport, to the server itself."""

    broker_name = "rabbitmq"

    @pytest.fixture
    def server(self, servers):
        return servers(self.broker_name)

    @pytest.fixture
    def channel(self, server):
        with server.connect() as connection:
            yield connection.channel()
