from prometheus_client.parser import text_string_to_metric_families

from bridge import Messenger
from bridge.contrib.prometheus import QueueCollector
from bridge.testing.probe import Probe
from bridge.testing.rig import wait_until
from bridge.transports import Packet
from tests.support.apps import local, on
from tests.support.projects import http, run, started, write
from tests.support.servers import free_port


def by_name(families):
    """Keys are a name without its prefix, and then the values of its labels in their order."""
    return {
        (it.name.removeprefix("messenger_"), *dict(sorted(it.labels.items())).values()): it.value
        for family in families
        for it in family.samples
    }


def scrape(port):
    text = http("GET", f"http://127.0.0.1:{port}/metrics").data.decode()
    return by_name(text_string_to_metric_families(text))


def test_counts_add_up_across_processes_and_their_restarts(rig):
    consumers = {"main": {"transports": ["work"], "processes": 2, "max_messages": 10}}
    messenger, port = rig.open({"work": rig.queue("work")}, consumers=consumers), free_port()
    messenger.dispatch_many([*map(Probe, range(30)), Probe(30, failures=1), Probe(31, failures=9)])
    messenger.transport("work").send([Packet(b"?", {"type": "anything"})])
    supervisor = rig.start("run", "--metrics", port)
    rig.callback(supervisor.wait)
    rig.callback(supervisor.terminate)
    expected = {
        ("handled_total", "probe.sent", "work"): 31,
        ("retried_total", "probe.sent", "work"): 4,
        ("failed_total", "probe.sent", "work"): 1,
        ("failed_total", "", "work"): 1,
        ("handler_duration_seconds_count", "probe.sent", "work"): 36,
        ("queue_messages", rig.name("work"), "failed", "work"): 2,
        ("queue_messages", rig.name("work"), "ready", "work"): 0,
        ("transport_up", "work"): 1,
    }

    wait_until(lambda: expected.items() <= scrape(port).items())

    assert rig.log_of(supervisor).count("Started main") > 2


def test_a_single_worker_serves_its_own(rig):
    rig.open({"work": rig.queue("work")}).dispatch(Probe(1, seconds=0.05))
    rig.start("consume", "--metrics", port := free_port())

    key = ("handler_duration_seconds_sum", "probe.sent", "work")
    assert wait_until(lambda: scrape(port).get(key)) >= 0.05


@on("in-memory", "sqlite", "filesystem", "redis", "postgresql", "mysql", "mongodb", "beanstalkd")
def test_the_age_of_the_oldest_message_grows_until_it_is_handled(rig):
    messenger = rig.open({"work": rig.queue("work")})
    key = ("oldest_message_age_seconds", rig.name("work"), "work")

    def age():
        return by_name(QueueCollector(messenger).collect())[key]

    assert age() == 0
    messenger.dispatch(Probe(1))
    wait_until(lambda: age() >= 1)
    messenger.dispatch(Probe(2))
    assert 1 <= age() < 600
    messenger.consume(until_empty=True)
    assert age() == 0


def test_a_broker_that_is_down_is_reported_as_such():
    messenger = local(transports={"work": f"redis://:s3cret@127.0.0.1:{free_port()}"})

    assert by_name(QueueCollector(messenger).collect()) == {("transport_up", "work"): 0}


def test_the_sync_lag_goes_on_through_retries_while_the_target_is_down(tmp_path):
    config = f"""
        messenger:
          connections: {{default: 'sqlite:///shop.db'}}
          publish:
            targets: {{storage: 'redis://127.0.0.1:{free_port()}'}}
            resources: {{product: {{table: product, target: storage}}}}
    """
    write(tmp_path, {"config/messenger.yaml": config})
    with Messenger.from_yaml(tmp_path / "config/messenger.yaml") as messenger:
        database = messenger.transport("publish.events").database
        database.run("CREATE TABLE product (id INTEGER PRIMARY KEY)")
        run(tmp_path, "messenger", "publish:setup")

        def metrics():
            return by_name(QueueCollector(messenger).collect())

        assert metrics()["sync_lag_seconds",] == 0
        database.run("INSERT INTO product VALUES (1)")
        with started(tmp_path, "messenger", "consume", "--all") as (_, log):
            wait_until(lambda: "retry 4" in log())
            assert metrics()["sync_lag_seconds",] >= 1.75


def test_what_a_failure_transport_holds_counts_as_failed(rig):
    transports = {"work": rig.queue("work"), "failed": rig.queue("failed")}
    messenger = rig.open(transports, failure_transport="failed")
    messenger.dispatch(Probe(1, failures=9))
    messenger.consume(until_empty=True, queues=rig.name("work"), time_limit="2m")

    metrics = by_name(QueueCollector(messenger).collect())

    assert metrics["queue_messages", rig.name("failed"), "failed", "failed"] == 1
