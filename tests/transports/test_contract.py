from dataclasses import replace

import pytest

from bridge.testing import (
    DeletionContract,
    InProcessContract,
    LeaseContract,
    RestartContract,
    TransportContract,
)
from bridge.testing.probe import Probe
from bridge.testing.rig import take
from bridge.transports.beanstalkd.receiver import BeanstalkdReceiver
from tests.support.deleting import delete


@pytest.fixture
def broker(broker):
    return replace(broker, delete=delete)


class TestInMemory(InProcessContract, LeaseContract):
    broker_name = "in-memory"


class TestSqlite(TransportContract, DeletionContract, LeaseContract):
    broker_name = "sqlite"


class TestRabbitMq(TransportContract, DeletionContract, RestartContract):
    broker_name = "rabbitmq"


class TestRabbitMq4(TransportContract, DeletionContract, RestartContract):
    broker_name = "rabbitmq4"


class TestQuorumQueues(TransportContract, DeletionContract, RestartContract):
    broker_name = "rabbitmq-quorum"

    def test_released_messages_keep_their_place_and_count_no_crash(self, rig):
        """Before RabbitMQ 4, a quorum queue puts a released message at its back."""
        messenger = rig.open({"work": rig.queue("work")})
        messenger.dispatch_many(map(Probe, range(5)))
        receiver = rig.receiver(messenger, "work", "work")

        receiver.release(take(receiver, 3))

        assert not any(delivery.redelivered for delivery in take(receiver, 5))


class TestQuorumQueues4(TransportContract, DeletionContract, RestartContract):
    broker_name = "rabbitmq4-quorum"


class TestRedis(TransportContract, DeletionContract, LeaseContract, RestartContract):
    broker_name = "redis"


class TestPostgres(TransportContract, DeletionContract, LeaseContract, RestartContract):
    broker_name = "postgresql"


class TestMysql(TransportContract, DeletionContract, LeaseContract, RestartContract):
    broker_name = "mysql"


class TestValkey(TransportContract, DeletionContract, LeaseContract, RestartContract):
    broker_name = "valkey"


class TestPgBouncer(TransportContract, DeletionContract, LeaseContract, RestartContract):
    broker_name = "pgbouncer"


class TestMysql8(TransportContract, DeletionContract, LeaseContract, RestartContract):
    broker_name = "mysql8"


class TestMongoDb(TransportContract, DeletionContract, LeaseContract, RestartContract):
    broker_name = "mongodb"


class TestFilesystem(TransportContract, DeletionContract, LeaseContract):
    broker_name = "filesystem"


class TestBeanstalkd(TransportContract, DeletionContract, LeaseContract, RestartContract):
    broker_name = "beanstalkd"

    def test_an_expired_claim_passes_on_and_its_owner_loses_all_rights(self, rig, monkeypatch):
        """Now and then, beanstalkd ends a reservation only at its owner's next command."""
        receivers, claim = set(), BeanstalkdReceiver._claim

        def claim_after_a_word_from_all(receiver, *arguments):
            receivers.add(receiver)
            for client in filter(None, (it._client for it in receivers)):
                client.using()
            return claim(receiver, *arguments)

        monkeypatch.setattr(BeanstalkdReceiver, "_claim", claim_after_a_word_from_all)
        super().test_an_expired_claim_passes_on_and_its_owner_loses_all_rights(rig)
