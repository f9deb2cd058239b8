"""Produce, and the ids and sequences of idempotent producers."""

import gzip
import struct
import uuid

from differential.accepted import FIRST_SEQUENCE, MALFORMED_BATCHES
from differential.producers import Producer, describe_producers, produce, produce_fields
from differential.records import AN_HOUR_AGO, CONTROL, GZIP, TRANSACTIONAL, batch
from differential.side import succeeds
from differential.wire import Message

GOOD = batch("a", "b")
SNAPPY, LZ4, ZSTD, APPEND_TIME, DELETE_HORIZON = 2, 3, 4, 0x08, 0x40


def zstd(data: bytes) -> bytes:
    """A frame of one block, which is not compressed."""
    block = (len(data) << 3 | 1).to_bytes(3, "little")
    return b"\x28\xb5\x2f\xfd\x20" + bytes([len(data)]) + block + data


def with_length(data: bytes, length: int) -> bytes:
    return data[:8] + struct.pack(">i", length) + data[12:]


BAD_BATCHES = [
    b"",
    GOOD[:10],
    GOOD[:30],
    GOOD[:-3],
    GOOD + GOOD,
    with_length(GOOD, 5),
    with_length(GOOD, -1),
    batch("a", Crc=1),
    batch("a", Magic=1),
    batch("a", Magic=3),
    batch("a", BaseOffset=7),
    batch(),
    batch("a", Count=2, LastOffsetDelta=1),
    batch("a", "b", Count=1, LastOffsetDelta=0),
    batch("a", LastOffsetDelta=4),
    batch("a", LastOffsetDelta=-2),
    batch("abcdef", Compress=lambda body: body[:-3]),
    batch("a", Compress=lambda body: body + b"\0\0"),
    batch({"Value": "a", "Headers": [(None, "b")]}),
    batch("a", Attributes=CONTROL),
    batch("a", Attributes=TRANSACTIONAL),
    batch("a", ProducerId=1, ProducerEpoch=0),
    batch("a" * 3000),
]
UNREADABLE_BATCHES = [
    *[batch("a", Attributes=codec, Compress=bytes) for codec in (GZIP, SNAPPY, LZ4, ZSTD, 7)],
    batch("a", Attributes=GZIP, Compress=lambda body: gzip.compress(body)[:14]),
]
BAD_BATCHES_THAT_KAFKA_STORES = [
    GOOD + GOOD[:30],
    batch("a", {"Value": "b", "OffsetDelta": 5}),
    batch("a", Attributes=APPEND_TIME),
    batch("a", Attributes=DELETE_HORIZON),
]


def test_every_version_stores_a_batch_and_refuses_what_has_no_place(both):
    topic = both.topic()
    missing = Message(topic, Name=both.name(), TopicId=uuid.UUID(int=7))
    for version in both.versions("Produce"):
        for acks in (-1, 1, 2):
            produce(both, topic, GOOD, version, Acks=acks)
        produce(both, topic, batch("a", Attributes=GZIP), version)
        produce(both, topic, batch("a", Attributes=ZSTD, Compress=zstd), version)
        produce(both, topic, GOOD, version, to=both.other_than(topic.Partitions[0].LeaderId))
        for index in (1, -1):
            produce(both, topic, GOOD, version, index)
        produce(both, missing, GOOD, version)
    produce(both, missing, GOOD, Acks=2)
    produce(both, Message(topic, Name="no spaces"), GOOD)
    produce(both, topic, GOOD, TopicData=[])
    produce(both, topic, GOOD, TopicData=[{"Name": topic.Name, "PartitionData": []}])
    produce(both, topic, GOOD, TransactionalId="unused")
    produce(both, topic, batch("a", MaxTimestamp=AN_HOUR_AGO + 9))
    produce(both, topic, batch({"Value": "a", "Timestamp": -1}))


def test_a_bad_batch_is_refused(both):
    topic = both.topic(configs={"max.message.bytes": 2000})
    for records in BAD_BATCHES:
        assert not succeeds(produce(both, topic, records))
    for records in UNREADABLE_BATCHES:
        with both.differing(MALFORMED_BATCHES, "'UNKNOWN_SERVER_ERROR' != 'INVALID_RECORD'"):
            produce(both, topic, records)
    produce(both, topic, GOOD)
    for records in BAD_BATCHES_THAT_KAFKA_STORES:
        pattern = r"'NONE' != 'INVALID_RECORD'|Offset: \d+ != -1"
        with both.differing(MALFORMED_BATCHES, pattern):
            produce(both, topic, records)


def test_a_compacted_topic_names_the_records_without_keys(both):
    topic, keyed = both.topic(configs={"cleanup.policy": "compact"}), {"Key": "k", "Value": "v"}
    for version in (7, 8, 13):
        for codec in (0, GZIP):
            produce(both, topic, batch(keyed, "a", keyed, "b", Attributes=codec), version)
    produce(both, topic, batch(keyed))


def test_a_write_without_acks_has_no_answer_and_its_failure_ends_the_connection(both):
    topic = both.topic()
    connection = both.connect(topic.Partitions[0].LeaderId)
    connection.start("Produce", 11, **produce_fields(topic, GOOD, Acks=0))
    connection.send("Produce", 11, **produce_fields(topic, GOOD))
    connection.send("Produce", 11, **produce_fields(topic, GOOD, 5, Acks=0))


def test_a_topic_that_stamps_its_records_tells_the_time(both):
    topic = both.topic(configs={"message.timestamp.type": "LogAppendTime"})
    producer = Producer(both)
    for _repeat in range(2):
        producer.send(topic, producer.batch(topic))
    produce(both, topic, batch("a", Crc=1))


def test_every_version_gives_out_a_producer_id(both):
    for version in both.versions("InitProducerId"):
        both.send("InitProducerId", version, until=succeeds, TransactionalId=None)
    producer = Producer(both)
    for id, epoch in [(producer.id, 0), (producer.id, -1), (-1, 0)]:
        both.send("InitProducerId", 4, TransactionalId=None, ProducerId=id, ProducerEpoch=epoch)


def test_repeats_gaps_and_epochs(both):
    topic, producer = both.topic(), Producer(both)
    for _ in range(7):
        producer.write(topic, count=2)
    for sequence, count in [(12, 2), (4, 2), (2, 2), (12, 1), (13, 1), (15, 1)]:
        producer.send(topic, producer.batch(topic, count=count, BaseSequence=sequence))
    for epoch, sequence in [(1, 3), (1, 0), (0, 14), (0, 12), (1, 0), (1, 1)]:
        producer.send(topic, producer.batch(topic, ProducerEpoch=epoch, BaseSequence=sequence))
    describe_producers(both, topic)


def test_a_producer_that_the_partition_has_not_seen(both):
    topic, producer = both.topic(), Producer(both)
    producer.send(topic, producer.batch(topic, ProducerId=1 << 40))
    with both.differing(FIRST_SEQUENCE, r"'NONE' != 'UNKNOWN_PRODUCER_ID'|BaseOffset: 1 != -1"):
        producer.send(topic, producer.batch(topic, BaseSequence=3))


def test_a_producer_goes_on_after_an_election(both):
    topic, producer = both.topic(), Producer(both)
    first, old_leader = producer.batch(topic), topic.Partitions[0].LeaderId
    producer.write(topic)
    topic = both.elect(topic)
    produce(both, topic, first, to=old_leader)
    producer.send(topic, first)
    producer.write(topic)
    describe_producers(both, topic)


def test_a_producer_goes_on_in_a_topic_that_is_created_again(both):
    old, producer = both.topic(), Producer(both)
    producer.write(old)
    both.delete_topic(old.Name)
    producer.write(old)
    topic = both.topic(name=old.Name)
    produce(both, Message(topic, TopicId=old.TopicId), producer.batch(topic), 13)
    describe_producers(both, topic)
    producer.write(topic)
    producer.write(topic)


def test_describing_producers_where_that_cannot_be_done(both):
    topic = both.topic()
    leader = topic.Partitions[0].LeaderId
    for name, indexes in [(topic.Name, [0, 1, -1]), (both.name(), [0]), ("no spaces", [0])]:
        both.send(
            "DescribeProducers", 0, leader, Topics=[{"Name": name, "PartitionIndexes": indexes}]
        )
    producer = Producer(both)
    producer.write(topic)
    asked = [{"Name": topic.Name, "PartitionIndexes": [0]}]
    both.send("DescribeProducers", 0, both.other_than(leader), Topics=asked)


def test_any_mix_of_writes_repeats_gaps_and_new_epochs(both, rng):
    topic, producers = both.topic(), [Producer(both) for _ in range(3)]
    for producer in producers:
        producer.write(topic)
    sent = []
    for _ in range(150):
        producer, count = rng.choice(producers), rng.randint(1, 3)
        match rng.choices(["next", "repeat", "gap", "epoch"], [10, 5, 2, 1])[0]:
            case "repeat" if sent:
                producer.send(topic, rng.choice(sent[-20:]))
                continue
            case "gap":
                ahead = producer.sequences[topic.Name, 0] + rng.randint(1, 3)
                producer.send(topic, producer.batch(topic, BaseSequence=ahead))
                continue
            case "epoch":
                producer.epoch += 1
                producer.sequences.clear()
        sent.append(producer.batch(topic, count=count))
        producer.write(topic, count=count)
    describe_producers(both, topic)
