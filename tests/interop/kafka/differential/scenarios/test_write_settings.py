"""The topic settings that decide which records are taken, and how they are stored."""

import time

from differential.accepted import ANY_TIMESTAMP
from differential.records import AN_HOUR_AGO, GZIP, batch
from differential.side import errors, succeeds

HOUR_MS = 3_600_000


def write(both, topic, *records, version=9, **header):
    partitions = [{"Index": 0, "Records": batch(*records, **header)}]
    data = [{"Name": topic.Name, "PartitionData": partitions}]
    leader = topic.Partitions[0].LeaderId
    return both.send("Produce", version, to=leader, Acks=-1, TimeoutMs=30_000, TopicData=data)


def read(both, topic):
    wanted = [{"Topic": topic.Name, "Partitions": [{"Partition": 0, "PartitionMaxBytes": 1 << 20}]}]
    answer = both.send("Fetch", 12, to=topic.Partitions[0].LeaderId, Topics=wanted)
    return answer.Responses[0].Partitions[0].Records


def in_hours(hours, key="k"):
    return {"Key": key, "Value": "v", "Timestamp": int(time.time() * 1000) + int(hours * HOUR_MS)}


def test_by_default_only_kafka_refuses_a_timestamp_that_is_hours_ahead(both):
    topic = both.topic()
    with both.differing(
        ANY_TIMESTAMP, r"'INVALID_TIMESTAMP' != 'NONE'|BaseOffset|RecordErrors|ErrorMessage"
    ):
        write(both, topic, in_hours(9))


def test_a_timestamp_may_be_as_far_ahead_as_its_topic_says(both):
    topic = both.topic(configs={"message.timestamp.after.max.ms": HOUR_MS})
    assert succeeds(write(both, topic, in_hours(0.9), {"Timestamp": 0}, {"Timestamp": -1}))
    for version in (7, 8):
        answer = write(both, topic, in_hours(0), in_hours(1.1), in_hours(9), version=version)
        assert errors(answer) == {"INVALID_TIMESTAMP"}
    assert len(read(both, topic)) == 1


def test_each_record_outside_the_given_bounds_is_named(both):
    bounds = {f"message.timestamp.{side}.max.ms": 3 * HOUR_MS for side in ("before", "after")}
    topic = both.topic(configs=bounds | {"cleanup.policy": "compact"})
    for codec in (0, GZIP):
        timely = [in_hours(-2), in_hours(2), {"Key": "k", "Timestamp": -1}]
        assert succeeds(write(both, topic, *timely, Attributes=codec))
        for records in (
            [in_hours(-4), in_hours(0), in_hours(4)],
            [in_hours(0, key=None), in_hours(-4), in_hours(0)],
            [in_hours(-4, key=None), in_hours(0)],
        ):
            assert errors(write(both, topic, *records, Attributes=codec))


def test_the_bounds_do_not_apply_where_the_node_sets_the_time(both):
    settings = {"message.timestamp.type": "LogAppendTime", "message.timestamp.before.max.ms": 1}
    assert succeeds(write(both, both.topic(configs=settings), in_hours(-9), in_hours(9)))


def test_a_batch_is_stored_in_the_topics_codec(both):
    for name, stored in (("gzip", GZIP), ("uncompressed", 0)):
        topic = both.topic(configs={"compression.type": name, "max.message.bytes": 2000})
        for codec in (0, GZIP):
            write(both, topic, "a", {"Key": "k", "Timestamp": AN_HOUR_AGO + 5}, Attributes=codec)
        assert [it.Attributes for it in read(both, topic)] == [stored, stored]
        refusals = errors(write(both, topic, "x" * 3000, Attributes=GZIP))
        assert refusals == (set() if stored else {"MESSAGE_TOO_LARGE"})


def test_a_compressed_record_is_held_to_its_own_limit(both):
    topic = both.topic(configs={"max.decompressed.message.bytes": 100})
    assert succeeds(write(both, topic, "x" * 200))
    assert succeeds(write(both, topic, "x" * 80, "x" * 80, Attributes=GZIP))
    assert errors(write(both, topic, "x", "x" * 200, Attributes=GZIP)) == {"INVALID_RECORD"}
