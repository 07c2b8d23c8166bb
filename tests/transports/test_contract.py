from bridge.testing import InProcessContract, LeaseContract, RestartContract, TransportContract


class TestInMemory(InProcessContract, LeaseContract):
    broker_name = "in-memory"


class TestSqlite(TransportContract, LeaseContract):
    broker_name = "sqlite"


class TestRabbitMq(TransportContract, RestartContract):
    broker_name = "rabbitmq"
