"""Metadata, DescribeTopicPartitions and DescribeCluster."""

import uuid

from differential.side import succeeds

ILLEGAL_NAMES = ["", ".", "..", "a b", "é", "x" * 250]


def named(*names):
    return [{"Name": name} for name in names]


def test_topics_are_found_by_name(both):
    one, three = both.topic(1), both.topic(3)
    for version in both.versions("Metadata"):
        answer = both.send("Metadata", version, Topics=named(three.Name, one.Name, one.Name))
        assert sorted(len(topic.Partitions) for topic in answer.Topics) == [1, 3]
        if version > 0:
            both.send("Metadata", version, Topics=[])


def test_topics_are_found_by_id(both):
    topic, other = both.topic(2), both.topic(1)
    by_id, unknown = {"Name": None, "TopicId": topic.TopicId}, {"TopicId": uuid.uuid4()}
    for version in both.versions("Metadata")[10:]:
        for topics in (
            [by_id],
            [by_id, by_id],
            [unknown | {"Name": None}],
            [unknown | {"Name": ""}],
            [unknown | {"Name": topic.Name}],
            [by_id | {"Name": other.Name}],
            [by_id, {"Name": topic.Name}],
            [{"Name": None}],
        ):
            both.send("Metadata", version, Topics=topics)


def test_a_name_that_is_illegal_or_unknown_is_refused(both):
    for version in both.versions("Metadata"):
        answer = both.send("Metadata", version, Topics=named(*ILLEGAL_NAMES))
        assert {topic.ErrorCode for topic in answer.Topics} == {"INVALID_TOPIC_EXCEPTION"}
        if version >= 4:
            topics = named(both.name(), *ILLEGAL_NAMES)
            both.send("Metadata", version, Topics=topics, AllowAutoTopicCreation=False)


def test_asking_for_a_topic_creates_it(both):
    for version in both.versions("Metadata"):
        name = both.name()
        both.send("Metadata", version, Topics=named(name))
        both.await_topic(name)
        both.send("Metadata", version, Topics=named(name))


def test_a_topic_that_is_created_again_has_another_id(both):
    old = both.topic(2)
    both.delete_topic(old.Name)
    by_old_id = [{"Name": None, "TopicId": old.TopicId}]
    both.send("Metadata", 13, Topics=by_old_id)
    both.send("Metadata", 13, Topics=named(old.Name), AllowAutoTopicCreation=False)
    new = both.topic(1, name=old.Name)
    assert both.send("Metadata", 13, Topics=by_old_id).Topics[0].ErrorCode == "UNKNOWN_TOPIC_ID"
    assert both.send("Metadata", 13, Topics=named(new.Name)).Topics[0].TopicId != old.TopicId
    both.send("DescribeTopicPartitions", 0, Topics=named(new.Name))


def test_an_election_raises_the_epoch_on_every_node(both):
    before = both.topic()
    after = both.elect(before)
    assert after.Partitions[0].LeaderId != before.Partitions[0].LeaderId
    for node in both.kafka.addresses:
        both.send("Metadata", 13, node, Topics=named(after.Name))
        both.send("DescribeTopicPartitions", 0, node, Topics=named(after.Name))


def test_the_cluster_is_described(both):
    for version in both.versions("DescribeCluster"):
        for endpoint_type in (1, 2, 0, 9):
            both.send("DescribeCluster", version, EndpointType=endpoint_type)
        both.send("DescribeCluster", version, IncludeFencedBrokers=True)


def test_partitions_are_described_in_pages(both):
    topics = named(*(both.topic(count).Name for count in (1, 2, 3)), both.name(), "a b")
    for limit in (1, 2, 3, 5, 6, 2000):
        cursor, seen = None, 0
        while cursor or not seen:
            page = both.send(
                "DescribeTopicPartitions",
                0,
                Topics=topics,
                ResponsePartitionLimit=limit,
                Cursor=cursor,
            )
            cursor = page.NextCursor
            seen += sum(len(topic.Partitions) for topic in page.Topics)
        assert seen == 6
    assert succeeds(both.send("DescribeTopicPartitions", 0, Topics=topics[:1]))


def test_seeded_pages_and_cursors(both, rng):
    stem = both.name()
    names = [both.topic(rng.randint(1, 3), name=both.name(f"{stem}-{n}")).Name for n in (1, 3, 5)]
    names += [f"{stem}-0", f"{stem}-4", f"{stem}-9", f"{stem}-2 "]
    for _ in range(60):
        cursor = {"TopicName": rng.choice(names), "PartitionIndex": rng.randint(-1, 4)}
        both.send(
            "DescribeTopicPartitions",
            0,
            Topics=named(*rng.choices(names, k=rng.randint(1, 6))),
            ResponsePartitionLimit=rng.choice([-1, 0, 1, 2, 3, 4, 2000]),
            Cursor=rng.choice([None, cursor]),
        )
