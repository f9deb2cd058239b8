"""MirrorMaker 2 copies a real Kafka into the cluster, with its default settings."""

import contextlib

import pytest
from confluent_kafka import OFFSET_BEGINNING, TopicPartition
from confluent_kafka.admin import ConfigResource, ConfigSource
from harness.clients import Clients, poll, result, send
from harness.jvm import java, write_properties
from harness.kafka import Kafka
from harness.waiting import PATIENCE_SECONDS, await_equal, await_true

PARTITIONS = 3
TOPICS = {
    "plain": {"retention.ms": "-1", "max.message.bytes": "2147483647", "local.retention.ms": "-2"},
    "table": {"cleanup.policy": "compact", "compression.type": "lz4", "segment.ms": "3600000"},
    "ledger": {"cleanup.policy": "delete,compact", "min.compaction.lag.ms": "86400000"},
}
GROUP, GROUP_OFFSET = "billing", 5


@pytest.fixture
def source():
    alone = {"transaction.state.log.replication.factor": 1, "transaction.state.log.min.isr": 1}
    with contextlib.closing(Kafka(1, alone)) as kafka:
        kafka.open()
        with contextlib.closing(Clients(kafka.bootstrap, {})) as clients:
            yield kafka.bootstrap, clients


def write(source: Clients, keys: range) -> set[tuple]:
    """Returns the records as `copied` gives them. Each fifth is a tombstone."""
    records = [
        {
            "partition": partition,
            "key": b"%d" % key,
            "value": b"value %d" % key if key % 5 else None,
            "headers": [("origin", b"kafka")],
        }
        for key in keys
        for partition in range(PARTITIONS)
    ]
    producer = source.producer()
    written = send(producer, "plain", *records) + send(producer, "table", *records)
    transactor = source.producer({"transactional.id": "ledger"})
    transactor.init_transactions(PATIENCE_SECONDS)
    for half in (records[: len(records) // 2], records[len(records) // 2 :]):
        transactor.begin_transaction()
        written += send(transactor, "ledger", *half)
        transactor.commit_transaction(PATIENCE_SECONDS)
    return {
        (f"source.{it.topic()}", it.partition(), it.key(), it.value(), it.timestamp())
        for it in written
    }


def await_copy(target: Clients, expected: set[tuple]) -> None:
    """MirrorMaker may write a record twice, but must keep the order of their first copies."""
    consumer, copied = target.consumer("auditor"), {}
    consumer.assign(
        [
            TopicPartition(f"source.{topic}", partition, OFFSET_BEGINNING)
            for topic in TOPICS
            for partition in range(PARTITIONS)
        ]
    )

    def missing() -> int:
        for it in poll(consumer):
            assert it.headers() == [("origin", b"kafka")]
            copied[it.topic(), it.partition(), it.key(), it.value(), it.timestamp()] = None
        return len(expected - copied.keys())

    await_equal("every record's copy", 0, missing)
    consumer.close()
    assert copied.keys() == expected
    for place in {record[:2] for record in copied}:
        keys = [int(record[2]) for record in copied if record[:2] == place]
        assert keys == sorted(keys), place


def given_settings(clients: Clients, topic: str) -> dict[str, str]:
    entries = result(clients.admin.describe_configs([ConfigResource("topic", topic)])).values()
    given = ConfigSource.DYNAMIC_TOPIC_CONFIG.value
    return {entry.name: entry.value for entry in entries if entry.source == given}


def test_topics_settings_and_groups_are_copied_and_outlive_a_node(
    source, cluster, clients, spawn, tmp_path
):
    source_address, source = source
    for name, settings in TOPICS.items():
        source.topic(PARTITIONS, name, settings)
    written = write(source, range(10))
    offsets = [TopicPartition("plain", index, GROUP_OFFSET) for index in range(PARTITIONS)]
    source.consumer(GROUP).commit(offsets=offsets, asynchronous=False)

    settings = {
        "clusters": "source,target",
        "source.bootstrap.servers": source_address,
        "target.bootstrap.servers": cluster.bootstrap,
        "source->target.enabled": "true",
        "sync.group.offsets.enabled": "true",
        # This topic is in the source, which has one node.
        "offset-syncs.topic.replication.factor": 1,
    }
    mirror_maker = spawn(
        "mirror-maker",
        *java(tmp_path, "org.apache.kafka.connect.mirror.MirrorMaker", project="mirror"),
        *[write_properties(tmp_path / "mirror.properties", settings), "--clusters", "target"],
    )
    for name in TOPICS:
        clients.await_partitions(f"source.{name}", PARTITIONS)
    await_copy(clients, written)

    cluster.kill(1)
    clients.renew_admin()
    written |= write(source, range(10, 20))
    await_copy(clients, written)
    assert {name: given_settings(clients, f"source.{name}") for name in TOPICS} == TOPICS

    # MirrorMaker translates offsets once a minute, and commits them once a minute.
    clients.read("source.checkpoints.internal", 1)
    await_true("the group's copy", lambda: len(clients.committed(GROUP)) == PARTITIONS)
    # A translation may fall short, so that no record is skipped.
    assert all(0 < offset <= GROUP_OFFSET for offset in clients.committed(GROUP).values())
    mirror_maker.assert_running()
    assert "InvalidConfigurationException" not in mirror_maker.errors()

    mirror_maker.kill()
    cluster.heal()
    for name in clients.admin.list_topics(timeout=PATIENCE_SECONDS).topics:
        if name.startswith(("source.", "mm2-")) or name == "heartbeats":
            clients.delete_topic(name)
