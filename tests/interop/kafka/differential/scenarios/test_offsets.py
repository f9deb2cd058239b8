"""OffsetCommit, OffsetFetch and OffsetDelete."""

import uuid

import pytest

from differential.accepted import NEW_PARTITIONS_START
from differential.brokers import USER
from differential.classic import Group, Member, at, offsets
from differential.side import errors, succeeds
from differential.wire import NIL, Message


def unknown(both):
    return Message(Name=both.name(), TopicId=uuid.uuid4())


def test_what_is_committed_is_fetched_at_every_version(both):
    topic, other = both.topic(4), both.topic(1)
    for version in both.versions("OffsetCommit"):
        group = Group(both)
        commit = offsets(
            topic,
            {"CommittedOffset": 2**63 - 1, "CommittedMetadata": "é", "CommittedLeaderEpoch": 7},
            {"CommittedOffset": -1, "CommittedMetadata": "none"},
            {"CommittedOffset": -2, "CommittedMetadata": None},
        )
        assert succeeds(group.commit(commit, at(other, 0), version=version))
        assert sorted(group.committed()) == [-2, -1, 0, 2**63 - 1]
    for version in both.versions("OffsetFetch"):
        for each in (group, Group(both)):
            each.fetch([(topic, [3, 0, 1, 2]), (other, [0])], version)
            each.fetch([(topic, [0, 0, 9, -1]), (topic, [1]), (other, [])], version)
            each.fetch([(unknown(both), [0]), (Message(Name="a b", TopicId=NIL), [0])], version)
            each.fetch([], version)
            if version >= 2:
                each.fetch(None, version)
        asked = {"GroupId": group.name, "Topics": None}
        for groups in ([], [asked, asked]) if version >= 8 else []:
            both.send("OffsetFetch", version, to=group.node, Groups=groups)


def test_a_bad_partition_does_not_keep_the_others_from_being_committed(both):
    topic, group = both.topic(3), Group(both)
    for version in both.versions("OffsetCommit"):
        good = {"CommittedOffset": version}
        wordy = [good | {"CommittedMetadata": "x" * length} for length in (4096, 4097)]
        for topics in (
            [],
            [at(topic)],
            [at(unknown(both), 1)],
            [at(Message(Name="", TopicId=NIL), 1)],
            [offsets(topic, *wordy, good, good), at(unknown(both), 1)],
            [offsets(topic, good | {"PartitionIndex": -1})],
            [offsets(topic, {"CommittedOffset": 50}, good | {"PartitionIndex": 0})],
        ):
            group.commit(*topics, version=version)
        group.commit(offsets(topic, wordy[1]), version=version, GenerationIdOrMemberEpoch=1)
        assert group.committed() == [version, version]


def test_whose_commit_counts_depends_on_the_groups_state(both):
    topic = both.topic()
    empty, live = Group(both, topic), Group(both, topic)
    empty.settle(gone := Member(empty, "gone"))
    gone.leave()
    live.settle(member := Member(live, "only", static=True))
    for version in both.versions("OffsetCommit"):
        for group in (None, empty, live):
            for generation in (1, 2, 0, -1):
                for id, instance in [
                    ("", None),
                    ("unknown", None),
                    ("", "only"),
                    (member.id, None),
                ]:
                    if group is None and generation < 0 and id:
                        continue
                    names = {"MemberId": id, "GroupInstanceId": instance}
                    (group or Group(both)).commit(
                        at(topic, 1), version=version, GenerationIdOrMemberEpoch=generation, **names
                    )
    live.fetch(MemberId="unknown", MemberEpoch=5)


def test_a_member_of_the_consumer_protocol_must_name_its_epoch(both):
    topic, group = both.topic(), Group(both)
    joining = {"SubscribedTopicNames": [topic.Name], "RebalanceTimeoutMs": 60_000}
    names = {"MemberId": "member"}
    heartbeats = [
        side.ask(
            getattr(group.node, name, group.node),
            "ConsumerGroupHeartbeat",
            1,
            GroupId=group.name,
            TopicPartitions=[],
            **names | joining,
        )
        for name, side in both.sides.items()
    ]
    assert all(map(succeeds, heartbeats))
    for version in (9, 10):
        for id, epoch in [("member", 99), ("member", -1), ("unknown", 1), (None, -1)]:
            group.fetch([(topic, [0])], version, MemberId=id, MemberEpoch=epoch)
    for version in both.versions("DescribeGroups"):
        group.describe(version=version)
    group.forget(topic, 0)
    group.delete()
    group.send("ConsumerGroupHeartbeat", 1, MemberEpoch=-1, **names)
    assert group.describe().GroupState == "Dead"
    assert group.delete().ErrorCode == "NONE"


def test_only_the_offsets_that_no_member_needs_are_deleted(both):
    read, unread = both.topic(2), both.topic(2)
    absent, consumers, connectors = Group(both), Group(both, read), Group(both)
    for group in (consumers, connectors):
        group.commit(at(read, 1, 2), at(unread, 3, -2))
    consumers.settle(consumer := Member(consumers, "consumer"))
    connectors.settle(Member(connectors, "connector", ProtocolType="connect"))
    for group in (absent, consumers, connectors):
        group.send("OffsetDelete", 0, Topics=[])
        group.send("OffsetDelete", 0, GroupId="", Topics=[])
        for topic, indexes in [
            (read, [0, 5]),
            (read, []),
            (unread, [1, 5, -1]),
            (unknown(both), [0]),
        ]:
            group.forget(topic, *indexes)
    assert sorted(consumers.committed()) == [1, 2, 3]
    consumer.leave()
    consumers.forget(read, 0, 1)
    assert consumers.committed() == [3]


def test_a_topic_that_is_deleted_and_created_again_has_no_offsets(both):
    old = both.topic(2)
    group = Group(both, old)
    group.settle(member := Member(group, "only"))
    member.commit(at(old, 5, 6))
    both.delete_topic(old.Name)
    group.fetch(until=lambda it: not it.Topics)
    for version in (9, 10):
        member.commit(at(old, 7), version=version)
        group.fetch([(old, [0])], version)
    new = both.topic(3, name=old.Name)
    assert errors(member.commit(at(old, 8), version=10)) == {"UNKNOWN_TOPIC_ID"}
    assert (group.committed(), member.heartbeat()) == ([], "NONE")
    member.commit(at(new, 1), version=10)
    for version in (9, 10):
        group.fetch([(new, [0, 1, 2])], version)
    group.fetch([(old, [0])], 10)


def test_a_group_is_given_the_start_of_a_new_partition(both):
    topic, group = both.topic(1), Group(both)
    group.commit(at(topic, 1))
    growth = {"Name": topic.Name, "Count": 2, "Assignments": None}
    both.send("CreatePartitions", 3, Topics=[growth], TimeoutMs=30_000)
    group.commit(at(both.await_topic(topic.Name, 2), 2))
    with both.differing(NEW_PARTITIONS_START, r"Partitions\[1\]\.CommittedOffset: -1 != 0"):
        group.fetch([(topic, [0, 1])])


def test_a_transaction_commits_for_a_live_group_that_it_names_alone(both):
    topic = both.topic()
    group = Group(both, topic)
    group.settle(Member(group, "only"))
    named, node = {"TransactionalId": group.name}, both.transaction_coordinator(group.name)
    producer = both.send("InitProducerId", 4, node, TransactionTimeoutMs=60_000, **named)
    named |= {"ProducerId": producer.ProducerId, "ProducerEpoch": producer.ProducerEpoch}
    for version in range(5):
        both.send("AddOffsetsToTxn", 3, node, GroupId=group.name, **named)
        assert succeeds(
            group.send("TxnOffsetCommit", version, Topics=[at(topic, version)], **named)
        )
        both.send("EndTxn", 3, node, Committed=True, **named)
        stable = {"Groups": [{"GroupId": group.name, "Topics": None}], "RequireStable": True}
        both.send(
            "OffsetFetch", 8, group.node, lambda it: succeeds(it) and it.Groups[0].Topics, **stable
        )
        assert group.committed() == [version]


@pytest.mark.locked
def test_a_user_sees_and_changes_only_the_offsets_of_its_topics(both):
    allowed, hidden, group = both.topic(), both.topic(), Group(both)
    group.commit(at(allowed, 1), at(hidden, 2))
    grant = {"Principal": f"User:{USER[0]}", "Host": "*", "PermissionType": 3}
    grant |= {"ResourcePatternType": 3}
    rights = [(2, allowed.Name, 3), (3, group.name, 3), (3, group.name, 6)]
    creations = [
        grant | {"ResourceType": kind, "ResourceName": name, "Operation": operation}
        for kind, name, operation in rights
    ]
    assert succeeds(both.send("CreateAcls", 3, Creations=creations))
    user, named = both.connect(login=USER), {"GroupId": group.name}
    user.send("OffsetDelete", 0, succeeds, Topics=[], **named)
    user.send("OffsetCommit", 9, succeeds, Topics=[at(allowed, 1)], **named)
    topics = (allowed, hidden, unknown(both))
    for version in both.versions("OffsetCommit"):
        user.send("OffsetCommit", version, Topics=[at(topic, 3) for topic in topics], **named)
    for version in both.versions("OffsetFetch"):
        by_name = [{"Name": topic.Name, "PartitionIndexes": [0]} for topic in topics]
        by_either = [
            it | {"TopicId": topic.TopicId} for it, topic in zip(by_name, topics, strict=True)
        ]
        user.send(
            "OffsetFetch", version, Topics=by_name, Groups=[named | {"Topics": by_either}], **named
        )
        if version >= 2:
            user.send(
                "OffsetFetch", version, Topics=None, Groups=[named | {"Topics": None}], **named
            )
    deleted = [{"Name": topic.Name, "Partitions": [{"PartitionIndex": 0}]} for topic in topics]
    user.send("OffsetDelete", 0, Topics=deleted, **named)
    assert group.committed() == [2]
    both.send(
        "DeleteAcls",
        3,
        Filters=[
            {
                "ResourceTypeFilter": kind,
                "ResourceNameFilter": name,
                "PatternTypeFilter": 3,
                "PrincipalFilter": None,
                "HostFilter": None,
                "Operation": operation,
                "PermissionType": 3,
            }
            for kind, name, operation in rights
        ],
    )
