"""Kafka's own fault-test clients, while each node in turn is killed and restarted."""

from harness.clients import unique
from harness.jvm import tool, write_properties
from harness.process import Process
from harness.waiting import await_true


def records(client: Process, event: str) -> list[tuple[int, int, str]]:
    return [(each["partition"], each["offset"], each["value"]) for each in client.events(event)]


def acknowledged(producer: Process) -> list[tuple[int, int, str]]:
    return records(producer, "producer_send_success")


def consumed(consumer: Process) -> list[tuple[int, int, str]]:
    return records(consumer, "record_data")


def await_progress(producer: Process, consumers: list[Process]) -> None:
    """Waits until every consumer has read a newly acknowledged record from every partition."""
    before = len(acknowledged(producer))

    def has_advanced(consumer: Process) -> bool:
        producer.assert_running()
        consumer.assert_running()
        fresh = set(acknowledged(producer)[before:]) & set(consumed(consumer))
        return {partition for partition, _, _ in fresh} == {0, 1, 2}

    await_true("records to flow on every partition", lambda: all(map(has_advanced, consumers)))


def test_nothing_is_lost_or_doubled_while_each_node_is_killed(cluster, clients, spawn, tmp_path):
    topic = clients.topic(partitions=3)
    target = ["--bootstrap-server", cluster.bootstrap, "--topic", topic]
    # The tool turns retries off, and idempotence with them.
    client_defaults = {"retries": 2**31 - 1, "enable.idempotence": "true"}
    producer = spawn(
        "producer",
        *tool(tmp_path, "VerifiableProducer"),
        *[*target, "--throughput", 200, "--acks", -1, "--repeating-keys", 30],
        *["--command-config", write_properties(tmp_path / "producer.properties", client_defaults)],
    )
    groups = {protocol: unique(protocol) for protocol in ("classic", "consumer")}
    consumers = [
        spawn(
            protocol,
            *tool(tmp_path, "VerifiableConsumer"),
            *[*target, "--group-id", group, "--group-protocol", protocol, "--verbose"],
        )
        for protocol, group in groups.items()
    ]

    await_progress(producer, consumers)
    for node in cluster.nodes:
        cluster.kill(node)
        await_progress(producer, consumers)
        cluster.heal()
        await_progress(producer, consumers)
    producer.stop()

    sent = sorted(acknowledged(producer))
    assert producer.events("producer_send_error") == []
    assert sorted(int(value) for _, _, value in sent) == list(range(len(sent)))
    for group, consumer in zip(groups.values(), consumers, strict=True):
        await_true(
            "the last commit", lambda g=group: sum(clients.committed(g).values()) >= len(sent)
        )
        consumer.stop()
        assert sorted(consumed(consumer), key=lambda record: record[0]) == sent
