from bridge.testing import InProcessContract, LeaseContract, RestartContract, TransportContract
from bridge.testing.probe import Probe
from bridge.testing.rig import take


class TestInMemory(InProcessContract, LeaseContract):
    broker_name = "in-memory"


class TestSqlite(TransportContract, LeaseContract):
    broker_name = "sqlite"


class TestRabbitMq(TransportContract, RestartContract):
    broker_name = "rabbitmq"


class TestRabbitMq4(TransportContract, RestartContract):
    broker_name = "rabbitmq4"


class TestQuorumQueues(TransportContract, RestartContract):
    broker_name = "rabbitmq-quorum"

    def test_released_messages_keep_their_place_and_count_no_crash(self, rig):
        """Before RabbitMQ 4, a quorum queue puts a released message at its back."""
        messenger = rig.open({"work": rig.queue("work")})
        messenger.dispatch_many(map(Probe, range(5)))
        receiver = rig.receiver(messenger, "work", "work")

        receiver.release(take(receiver, 3))

        assert not any(delivery.redelivered for delivery in take(receiver, 5))


class TestQuorumQueues4(TransportContract, RestartContract):
    broker_name = "rabbitmq4-quorum"


class TestRedis(TransportContract, LeaseContract, RestartContract):
    broker_name = "redis"


class TestPostgres(TransportContract, LeaseContract, RestartContract):
    broker_name = "postgresql"


class TestMysql(TransportContract, LeaseContract, RestartContract):
    broker_name = "mysql"


class TestMongoDb(TransportContract, LeaseContract, RestartContract):
    broker_name = "mongodb"


class TestFilesystem(TransportContract, LeaseContract):
    broker_name = "filesystem"


class TestBeanstalkd(TransportContract, LeaseContract, RestartContract):
    broker_name = "beanstalkd"
