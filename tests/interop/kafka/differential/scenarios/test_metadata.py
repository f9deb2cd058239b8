"""Metadata, DescribeTopicPartitions and DescribeCluster."""

import uuid

import pytest

from differential.accepted import NO_INTERNAL_TOPICS
from differential.brokers import USER
from differential.pair import MILLRACE, half
from differential.side import errors, succeeds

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
        answer = both.send("Metadata", version, Topics=named(name))
        assert errors(answer) == {"UNKNOWN_TOPIC_OR_PARTITION"}
        both.await_topic(name)
        both.send("Metadata", version, Topics=named(name))


def test_asking_for_a_topic_of_kafkas_own_does_not_create_it(both):
    both.coordinator("any"), both.transaction_coordinator("any")
    topics = named("__consumer_offsets", "__transaction_state", "__cluster_metadata")
    pattern = r"\[__(consumer|trans)\w+\]\.(ErrorCode|TopicId|Partitions\[\d\]: .* != absent)"
    with both.differing(NO_INTERNAL_TOPICS, pattern):
        for version in both.versions("Metadata"):
            answer = both.send("Metadata", version, Topics=topics)
            assert errors(half(answer, MILLRACE)) == {"UNKNOWN_TOPIC_OR_PARTITION"}
        both.send("DescribeTopicPartitions", 0, Topics=topics)
    wanted = [{"Name": it["Name"], "NumPartitions": 1, "ReplicationFactor": 3} for it in topics]
    assert errors(both.millrace.ask(1, "CreateTopics", 7, Topics=wanted)) == {"INVALID_REQUEST"}
    listed = both.millrace.ask(1, "Metadata", 12, Topics=None).Topics
    assert [topic.Name for topic in listed if topic.Name.startswith("__")] == []


def test_every_topic_is_listed(both):
    ours = {both.topic(1).Name, both.topic(2).Name}
    asked = [("Metadata", version, None) for version in both.versions("Metadata")[1:]]
    for api, version, topics in [*asked, ("Metadata", 0, []), ("DescribeTopicPartitions", 0, [])]:
        answers = [side.ask(1, api, version, Topics=topics) for side in both.sides.values()]
        for answer in answers:
            answer["Topics"] = [topic for topic in answer.Topics if topic.Name in ours]
        assert len(both.judge(api, version, {"Topics": topics}, *answers).Topics) == 2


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


def ask_what_is_allowed(connection, both, topics):
    for version in both.versions("Metadata")[8:]:
        for may_create in (False, True):
            connection.send(
                "Metadata",
                version,
                Topics=topics[:-1] if may_create else topics,
                AllowAutoTopicCreation=may_create,
                IncludeClusterAuthorizedOperations=True,
                IncludeTopicAuthorizedOperations=True,
            )
    for version in both.versions("DescribeCluster"):
        connection.send("DescribeCluster", version, IncludeClusterAuthorizedOperations=True)
    for limit in (1, 2000):
        connection.send("DescribeTopicPartitions", 0, Topics=topics, ResponsePartitionLimit=limit)


def test_a_client_is_told_what_it_may_do(both):
    ask_what_is_allowed(both.connect(), both, named(both.topic().Name, "a b", both.name()))


@pytest.mark.locked
def test_a_user_is_told_only_of_topics_that_it_has_a_right_on(both):
    seen, hidden = both.topic(2, name=both.name("a")), both.topic(name=both.name("b"))
    unknown = both.name("c")
    for name in (seen.Name, unknown):
        acl = {"ResourceType": 2, "ResourceName": name, "ResourcePatternType": 3}
        acl |= {"Principal": f"User:{USER[0]}", "Host": "*", "Operation": 3, "PermissionType": 3}
        both.send("CreateAcls", 3, Creations=[acl])
    user = both.connect(login=USER)
    for_unknown = {"Topics": named(unknown), "AllowAutoTopicCreation": False}
    user.send(
        "Metadata", 13, lambda it: errors(it) == {"UNKNOWN_TOPIC_OR_PARTITION"}, **for_unknown
    )
    ask_what_is_allowed(user, both, named(seen.Name, hidden.Name, both.name(), "a b", unknown))
    user.send("Metadata", 13, Topics=named(unknown), IncludeTopicAuthorizedOperations=True)
    user.send(
        "Metadata", 13, Topics=[{"Name": None, "TopicId": it.TopicId} for it in (seen, hidden)]
    )
