"""What a topic's replicas and settings do where Millrace is more than Kafka."""

import json
import time

import pytest
from confluent_kafka.admin import NewTopic
from differential.side import Side, succeeds
from harness.clients import result, send, unique, values

pytestmark = pytest.mark.millrace_only

DAY_MS = 86_400_000
CODECS = ["uncompressed", "gzip", "snappy", "lz4", "zstd"]


def test_a_topic_that_asked_for_two_replicas_outlives_its_leader(cluster, clients):
    topic = unique("topic")
    result(clients.admin.create_topics([NewTopic(topic, 1, 2)]))
    producer = clients.producer()
    send(producer, topic, {"value": "before"})
    cluster.kill(clients.admin.list_topics(topic).topics[topic].partitions[0].leader)
    send(producer, topic, {"value": "after"})
    assert values(clients.read(topic, 2)) == ["before", "after"]


def test_a_move_is_listed_as_a_reassignment_until_it_ends(cluster):
    topic, side = unique("topic"), Side(cluster.address(1), None)
    cluster.cli("topic", "create", topic, "--partitions", 1, "--replicas", 2)
    partition = side.describe(topic, succeeds).Partitions[0]
    (follower,) = set(partition.ReplicaNodes) - {partition.LeaderId}
    (newcomer,) = set(cluster.nodes) - set(partition.ReplicaNodes)
    # The move cannot end while the partition lacks a majority.
    cluster.kill(follower)
    cluster.cli("topic", "alter", topic, "--replicas", 3)

    def moves(until, indexes=(0,)):
        asked = [{"Name": topic, "PartitionIndexes": list(indexes)}]
        return side.ask(newcomer, "ListPartitionReassignments", 0, until, Topics=asked).Topics

    (move,) = moves(lambda answer: answer.Topics)[0].Partitions
    assert (sorted(move.Replicas), move.RemovingReplicas) == (list(cluster.nodes), [])
    assert move.AddingReplicas == [newcomer]
    assert moves(succeeds, [1]) == []
    cluster.heal()
    moves(lambda answer: answer.Topics == [])


def test_a_bound_on_timestamps_holds_for_grpc_clients_once_it_is_given(cluster, clients):
    topic = clients.topic()
    tomorrow = json.dumps({"value": "early", "timestamp": int(time.time() * 1000) + DAY_MS})
    cluster.cli("produce", topic, "--format", "jsonl", stdin=tomorrow)
    cluster.cli("topic", "alter", topic, "--config", "message.timestamp.after.max.ms=1h")
    with pytest.raises(AssertionError, match="message.timestamp.after.max.ms"):
        cluster.cli("produce", topic, "--format", "jsonl", stdin=tomorrow)
    cluster.cli("produce", topic, stdin="timely\n")
    assert values(clients.read(topic, 2)) == ["early", "timely"]


@pytest.mark.parametrize("codec", CODECS)
def test_batches_from_either_protocol_are_stored_in_the_topics_codec(cluster, clients, codec):
    topic, text = clients.topic(config={"compression.type": codec}), "again and " * 100
    for sent in ("none", "zstd"):
        send(clients.producer({"compression.type": sent}), topic, {"value": text})
    cluster.cli("produce", topic, stdin=f"{text}\n")
    assert values(clients.read(topic, 3)) == [text] * 3

    side = Side(cluster.address(1), None)
    leader = side.describe(topic, succeeds).Partitions[0].LeaderId
    wanted = [{"Topic": topic, "Partitions": [{"Partition": 0, "PartitionMaxBytes": 1 << 20}]}]
    (fetched,) = side.ask(leader, "Fetch", 12, Topics=wanted).Responses[0].Partitions
    assert [batch.Attributes for batch in fetched.Records] == [CODECS.index(codec)] * 3
