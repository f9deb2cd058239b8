"""Administering with confluent-kafka."""

import pytest
from confluent_kafka import (
    ConsumerGroupState,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    NewPartitions,
    NewTopic,
)
from harness.clients import receive, result, send, unique
from harness.waiting import await_equal


def error_code(futures: dict) -> int:
    with pytest.raises(KafkaException) as refusal:
        result(futures)
    return refusal.value.args[0].code()


def await_overrides(clients, topic: str, expected: dict[str, str]) -> None:
    def overrides() -> dict[str, str]:
        entries = result(clients.admin.describe_configs([ConfigResource("topic", topic)])).values()
        own = ConfigSource.DYNAMIC_TOPIC_CONFIG.value
        return {entry.name: entry.value for entry in entries if entry.source == own}

    await_equal("the topic's settings", expected, overrides)


def test_the_cluster_is_described(clients, cluster):
    described = clients.admin.describe_cluster(request_timeout=30).result()
    addresses = {node.id: f"{node.host}:{node.port}" for node in described.nodes}
    assert addresses == {node: cluster.address(node) for node in cluster.nodes}
    assert described.controller.id in addresses
    assert described.cluster_id


def test_a_topic_is_created_grown_described_and_deleted(clients):
    admin, topic = clients.admin, clients.topic(partitions=2)
    assert error_code(admin.create_topics([NewTopic(topic, 2)])) == KafkaError.TOPIC_ALREADY_EXISTS

    result(admin.create_partitions([NewPartitions(topic, 4)]))
    clients.await_partitions(topic, 4)
    partitions = result(admin.describe_topics(TopicCollection([topic]))).partitions
    assert [sorted(node.id for node in each.replicas) for each in partitions] == [[1, 2, 3]] * 4

    clients.delete_topic(topic)
    assert error_code(admin.delete_topics([topic])) == KafkaError.UNKNOWN_TOPIC_OR_PART


@pytest.mark.filterwarnings("ignore:alter_configs has been deprecated")
def test_alter_configs_replaces_every_setting(clients):
    topic = clients.topic(config={"retention.ms": "3600000"})
    replacement = ConfigResource("topic", topic, set_config={"max.message.bytes": "5000"})
    result(clients.admin.alter_configs([replacement]))
    await_overrides(clients, topic, {"max.message.bytes": "5000"})


def test_incremental_alter_configs_keeps_the_other_settings(clients):
    topic = clients.topic(config={"retention.ms": "3600000"})
    entry = ConfigEntry("max.message.bytes", "5000", incremental_operation=AlterConfigOpType.SET)
    change = ConfigResource("topic", topic, incremental_configs=[entry])
    result(clients.admin.incremental_alter_configs([change]))
    await_overrides(clients, topic, {"retention.ms": "3600000", "max.message.bytes": "5000"})


def test_a_group_is_listed_described_rewound_and_deleted(clients, protocol):
    admin, topic, group = clients.admin, clients.topic(), unique("group")
    send(clients.producer(), topic, {"value": "a"}, {"value": "b"})
    consumer = clients.consumer(group, {"group.protocol": protocol, "client.id": "worker"})
    consumer.subscribe([topic])
    receive(consumer, 2)
    consumer.commit(asynchronous=False)

    def listed() -> list:
        groups = admin.list_consumer_groups().result().valid
        return [(each.state, each.type.name.lower()) for each in groups if each.group_id == group]

    await_equal("a stable group", [(ConsumerGroupState.STABLE, protocol)], listed)
    (member,) = result(admin.describe_consumer_groups([group])).members
    assert member.client_id == "worker"
    assert member.assignment.topic_partitions == [TopicPartition(topic, 0)]
    assert error_code(admin.delete_consumer_groups([group])) == KafkaError.NON_EMPTY_GROUP

    consumer.close()
    await_equal("an empty group", [ConsumerGroupState.EMPTY], lambda: [s for s, _ in listed()])
    rewound = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, 0, 1)])
    result(admin.alter_consumer_group_offsets([rewound]))
    assert clients.committed(group) == {0: 1}

    result(admin.delete_consumer_groups([group]))
    assert (listed(), clients.committed(group)) == ([], {})
