"""Kafka's protocol and gRPC, which the command line speaks, see the same records and groups."""

import base64
import json

import pytest
from harness.clients import receive, send, unique, values
from harness.waiting import await_equal

pytestmark = pytest.mark.millrace_only

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
STAMP = 1_767_225_600_000
BINARY = bytes(range(256))

AS_KAFKA = [
    {"key": b"ja", "value": "こんにちは".encode() * 50, "headers": [("a", b"1"), ("a", b"2")]},
    {"key": None, "value": BINARY, "headers": None},
    {"key": b"", "value": b"", "headers": None},
    {"key": b"tombstone", "value": None, "headers": None},
]
AS_JSON = [
    {
        "key": "ja",
        "value": "こんにちは" * 50,
        "headers": [{"key": "a", "value": "1"}, {"key": "a", "value": "2"}],
    },
    {"key": None, "value_base64": base64.b64encode(BINARY).decode(), "headers": []},
    {"key": "", "value": "", "headers": []},
    {"key": "tombstone", "value": None, "headers": []},
]


def stamped(records: list[dict]) -> list[dict]:
    return [record | {"timestamp": STAMP + index} for index, record in enumerate(records)]


def consume(cluster, topic: str, *flags: str) -> list[dict]:
    printed = cluster.cli("consume", topic, "--until-end", "--json", *flags)
    return [json.loads(line) for line in printed.splitlines()]


def describe(cluster, group: str) -> dict:
    return json.loads(cluster.cli("group", "describe", group, "--json"))


@pytest.mark.parametrize("codec", CODECS)
def test_records_from_a_kafka_client_read_the_same_through_grpc(cluster, clients, codec):
    topic = clients.topic()
    producer = clients.producer({"compression.type": codec, "linger.ms": 1000})
    send(producer, topic, *stamped(AS_KAFKA))
    assert consume(cluster, topic) == [
        record | {"topic": topic, "partition": 0, "offset": offset}
        for offset, record in enumerate(stamped(AS_JSON))
    ]


@pytest.mark.parametrize("codec", CODECS)
def test_records_from_grpc_read_the_same_through_a_kafka_client(cluster, clients, codec):
    topic = unique("topic")
    cluster.cli("topic", "create", topic, "--partitions", 1)
    lines = "".join(f"{json.dumps(record)}\n" for record in stamped(AS_JSON))
    cluster.cli("produce", topic, "--format", "jsonl", "--compression", codec, stdin=lines)
    assert [
        {"key": m.key(), "value": m.value(), "headers": m.headers(), "timestamp": m.timestamp()[1]}
        for m in clients.read(topic, len(AS_JSON))
    ] == stamped(AS_KAFKA)


def test_log_append_time_reads_the_same_through_both(cluster, clients):
    topic = clients.topic(config={"message.timestamp.type": "LogAppendTime"})
    send(clients.producer(), topic, {"value": "kafka", "timestamp": 1000})
    cluster.cli("produce", topic, "--format", "jsonl", stdin='{"value": "grpc", "timestamp": 1000}')
    stamps = [message.timestamp()[1] for message in clients.read(topic, 2)]
    assert [record["timestamp"] for record in consume(cluster, topic)] == stamps
    assert 1000 not in stamps


def test_a_group_stopped_on_one_protocol_resumes_on_the_other(cluster, clients, protocol):
    topic, group = clients.topic(), unique("group")

    def produce_and_read_through_grpc(lines: str) -> list[str]:
        cluster.cli("produce", topic, stdin=lines)
        return [record["value"] for record in consume(cluster, topic, "--group", group)]

    assert produce_and_read_through_grpc("a\nb\n") == ["a", "b"]
    assert clients.committed(group) == {0: 2}

    cluster.cli("produce", topic, stdin="c\nd\n")
    consumer = clients.consumer(group, {"group.protocol": protocol, "client.id": "worker"})
    consumer.subscribe([topic])
    assert values(receive(consumer, 2)) == ["c", "d"]
    consumer.commit(asynchronous=False)
    described = describe(cluster, group)
    assert [(member["client_id"], member["partitions"]) for member in described["members"]] == [
        ("worker", [{"topic": topic, "partition": 0}])
    ]
    assert [(offset["committed"], offset["lag"]) for offset in described["offsets"]] == [(4, 0)]

    consumer.close()
    await_equal("the group to empty", "empty", lambda: describe(cluster, group)["state"])
    assert produce_and_read_through_grpc("e\n") == ["e"]
