"""Producing and reading with confluent-kafka, on the current librdkafka."""

import json
import time

import pytest
from confluent_kafka import (
    TIMESTAMP_CREATE_TIME,
    TIMESTAMP_LOG_APPEND_TIME,
    KafkaError,
    TopicPartition,
)
from confluent_kafka.admin import OffsetSpec
from harness.clients import result, send, unique, values
from harness.waiting import PATIENCE_SECONDS, await_equal, await_true


def numbered(start: int, end: int) -> list[dict]:
    return [{"value": str(number)} for number in range(start, end)]


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_keys_values_headers_and_tombstones_come_back_as_sent(clients, codec):
    topic = clients.topic()
    records = [
        {
            "key": b"text",
            "value": "こんにちは".encode() * 200,
            "headers": [("a", b"1"), ("a", b"2")],
        },
        {"key": b"\x00\xff", "value": bytes(range(256)), "headers": [("no", None), ("empty", b"")]},
        {"key": b"", "value": b"", "headers": None},
        {"key": b"tombstone", "value": None, "headers": None},
        {"key": None, "value": b"no key", "headers": None},
    ]
    send(clients.producer({"compression.type": codec, "linger.ms": 1000}), topic, *records)
    read = clients.read(topic, len(records))
    assert [{"key": m.key(), "value": m.value(), "headers": m.headers()} for m in read] == records


@pytest.mark.parametrize("acks", [0, 1])
def test_records_arrive_in_order_with_fewer_acks(clients, acks):
    topic = clients.topic()
    producer = clients.producer(
        {"enable.idempotence": False, "acks": acks, "batch.num.messages": 7}
    )
    send(producer, topic, *numbered(0, 100))
    assert values(clients.read(topic, 100)) == [str(number) for number in range(100)]


def test_a_search_by_time_lands_on_the_record(clients):
    topic, now = clients.topic(), int(time.time() * 1000)
    stamps = [now - 400, now - 300, now - 100, now - 200]
    producer = clients.producer({"compression.type": "lz4", "linger.ms": 1000})
    send(producer, topic, *[{"value": "x" * 100, "timestamp": stamp} for stamp in stamps])
    read = clients.read(topic, 4)
    assert [m.timestamp() for m in read] == [(TIMESTAMP_CREATE_TIME, stamp) for stamp in stamps]

    consumer = clients.consumer(unique("group"))
    (found,) = consumer.offsets_for_times([TopicPartition(topic, 0, now - 350)], PATIENCE_SECONDS)
    assert found.offset == 1
    newest = result(
        clients.admin.list_offsets({TopicPartition(topic, 0): OffsetSpec.max_timestamp()})
    )
    assert (newest.offset, newest.timestamp) == (2, now - 100)


def test_log_append_time_replaces_the_producers_timestamp(clients):
    topic = clients.topic(config={"message.timestamp.type": "LogAppendTime"})
    before = int(time.time() * 1000)
    (sent,) = send(clients.producer(), topic, {"value": "x", "timestamp": 1000})
    (read,) = clients.read(topic, 1)
    assert read.timestamp() == (TIMESTAMP_LOG_APPEND_TIME, sent.timestamp()[1])
    assert before <= read.timestamp()[1] <= time.time() * 1000


def test_a_record_over_the_topics_limit_is_refused(clients):
    topic = clients.topic(config={"max.message.bytes": "2000"})
    producer, errors = clients.producer(), []
    producer.produce(topic, "x" * 3000, on_delivery=lambda error, _: errors.append(error))
    producer.flush(PATIENCE_SECONDS)
    assert [error.code() for error in errors] == [KafkaError.MSG_SIZE_TOO_LARGE]
    assert send(producer, topic, {"value": "small"})[0].offset() == 0


def test_an_idempotent_producer_goes_on_into_a_recreated_topic(clients):
    topic = clients.topic()
    producer = clients.producer({"allow.auto.create.topics": False})
    send(producer, topic, *numbered(0, 3))
    clients.delete_topic(topic)
    clients.topic(name=topic)
    assert [message.offset() for message in send(producer, topic, *numbered(3, 6))] == [0, 1, 2]
    assert values(clients.read(topic, 3)) == ["3", "4", "5"]


@pytest.mark.layout("impatient")
def test_an_idempotent_producer_goes_on_after_its_idle_connection_is_closed(clients):
    topic, connections = clients.topic(), []

    def note_connection(report: str) -> None:
        statistics = json.loads(report)
        nodes = [node for node in statistics["brokers"].values() if node["nodeid"] == 1]
        if statistics["txmsgs"] > 0:
            connections.extend((node["state"], node["connects"]) for node in nodes)

    producer = clients.producer({"statistics.interval.ms": 100, "stats_cb": note_connection})
    send(producer, topic, *numbered(0, 3))

    def has_been_disconnected() -> bool:
        producer.poll(0)
        # librdkafka's own count of disconnects leaves out the closing of an idle connection.
        return any(each != ("UP", connections[0][1]) for each in connections)

    await_true("the node to close the connection", has_been_disconnected)
    assert [message.offset() for message in send(producer, topic, *numbered(3, 6))] == [3, 4, 5]
    assert values(clients.read(topic, 6)) == ["0", "1", "2", "3", "4", "5"]


@pytest.mark.millrace_only
@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_a_compacted_topic_is_read_to_its_end(clients, codec):
    """Kafka would end its newest segment only with a further write."""
    config = {"cleanup.policy": "compact", "delete.retention.ms": "0", "segment.ms": "1"}
    topic = clients.topic(config=config)
    producer = clients.producer({"compression.type": codec, "linger.ms": 1000})
    send(producer, topic, *[{"key": key, "value": key * 500} for key in "abcab"])
    send(producer, topic, {"key": "a", "value": None})

    def read() -> list[tuple[int, bytes]]:
        consumer = clients.consumer(unique("reader"), {"enable.partition.eof": True})
        consumer.assign([TopicPartition(topic, 0, 0)])
        found = []
        while not (message := consumer.poll(PATIENCE_SECONDS)).error():
            found.append((message.offset(), message.value()))
        assert (message.error().code(), message.offset()) == (KafkaError._PARTITION_EOF, 6)
        consumer.close()
        return found

    left = [(2, b"c" * 500), (4, b"b" * 500), (5, None)]
    await_equal("only the live keys and the last record to be left", left, read)
