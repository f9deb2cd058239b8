"""ConsumerGroupHeartbeat and ConsumerGroupDescribe, and the commits of such a group's members."""

import itertools

import pytest

from differential.accepted import OWNERS_COMMIT, STALE_MEMBERS_REJOIN
from differential.both import unique
from differential.brokers import USER
from differential.members import Group, Polling
from differential.pair import Pair
from differential.side import succeeds

HEARTBEAT, DESCRIBE = "ConsumerGroupHeartbeat", "ConsumerGroupDescribe"


def pair_of(group, version=1, instances=(None, None)):
    """Two members that have a topic's two partitions, one each."""
    first = Polling(group, "a", instances[0], version)
    second = Polling(group, "b", instances[1], version)
    for step in (first.join, second.join, first.heartbeat, first.report, second.heartbeat):
        step()
        group.describe(version)
    assert (first.partitions, second.partitions) == ([0], [1])
    return first, second


def test_partitions_move_as_members_join_and_leave(both):
    topic = both.topic(2)
    for version in both.versions(HEARTBEAT):
        group = Group(both, topic)
        first, second = pair_of(group, version)
        assert group.describe(version, IncludeAuthorizedOperations=True).GroupState == "Stable"
        assert first.heartbeat().Assignment is None
        assert first.heartbeat(**first.everything()).Assignment
        second.leave()
        assert group.describe(version).GroupState == "Assigning"
        first.heartbeat(RackId="north")
        assert first.partitions == [0, 1]
        group.describe(version)
        first.leave()
        assert group.describe(version).GroupState == "Empty"


def test_a_group_is_not_stable_until_a_member_has_heard_of_its_partition(both):
    group = Group(both, both.topic(2))
    first, second = Polling(group, "a"), Polling(group, "b")
    for step in (first.join, second.join, first.heartbeat, first.report):
        step()
    described = group.describe()
    assert described.GroupState == "Reconciling"
    known = {it.MemberId: len(it.Assignment.TopicPartitions) for it in described.Members}
    assert known == {"a": 1, "b": 0}


def test_the_coordinator_names_a_member_of_version_0(both):
    member = Polling(Group(both, both.topic(1)), "", version=0)
    member.join(ServerAssignor=None)
    assert member.id and succeeds(member.report())
    assert member.group.describe().AssignorName == "uniform"


def test_an_invalid_heartbeat_is_refused(both):
    topic = both.topic(1)
    for version in both.versions(HEARTBEAT):
        member = Polling(Group(both, topic), "a", version=version)
        member.join()
        for fields in (
            {"MemberId": "", "MemberEpoch": 1},
            {"MemberId": " ", "MemberEpoch": -1},
            {"GroupId": ""},
            {"GroupId": " "},
            {"InstanceId": ""},
            {"RackId": ""},
            {"RebalanceTimeoutMs": -1},
            {"TopicPartitions": None},
            {"TopicPartitions": member.assigned},
            {"SubscribedTopicNames": None},
            {"MemberEpoch": -2},
            {"MemberEpoch": -3},
            {"ServerAssignor": "sticky"},
            {"ServerAssignor": "", "MemberEpoch": -1},
            {"MemberId": "nobody", "MemberEpoch": 1},
            {"MemberId": "nobody", "MemberEpoch": -1},
            {"InstanceId": "nowhere", "MemberEpoch": member.epoch},
            {"InstanceId": "nowhere", "MemberEpoch": -2},
            {"MemberEpoch": member.epoch + 1},
        ):
            joining = member.everything() | {"MemberEpoch": 0, "TopicPartitions": []}
            assert not succeeds(member.ask(**joining | fields)), fields
    assert not succeeds(member.join(MemberId=""))


def test_only_consumer_groups_are_described(both):
    group = Group(both, both.topic(1))
    for version in both.versions(DESCRIBE):
        assert group.describe(version).ErrorCode == "GROUP_ID_NOT_FOUND"
        assert group.describe(version, GroupIds=[""]).ErrorCode == "INVALID_GROUP_ID"
        both.send(DESCRIBE, version, GroupIds=[])
    Polling(group, "").commit(0, epoch=-1)
    assert group.describe().ErrorCode == "GROUP_ID_NOT_FOUND"
    Polling(group, "a").join()
    assert group.describe(GroupIds=[group.name] * 2).GroupState == "Stable"


def test_a_member_of_a_group_that_is_gone_is_told_to_join_again(both):
    member = Polling(Group(both, both.topic(1)), "a")
    with both.differing(STALE_MEMBERS_REJOIN, "'GROUP_ID_NOT_FOUND' != 'UNKNOWN_MEMBER_ID'"):
        member.ask(MemberEpoch=2)
        member.leave()


def test_a_static_member_that_was_fenced_can_join_again(both):
    member = Polling(Group(both, both.topic(1)), "a", "east")
    member.join()
    with both.differing(STALE_MEMBERS_REJOIN, "^ConsumerGroupHeartbeat"):
        answer = member.join()
    assert answer.ErrorCode == Pair("UNRELEASED_INSTANCE_ID", "NONE")


def test_a_member_joins_again_without_its_assignor_pattern_or_topics(both):
    group = Group(both, both.topic(1))
    member = Polling(group, "a")
    member.join(RackId="north")
    for left_out in (
        {"ServerAssignor": None},
        {"SubscribedTopicNames": None, "SubscribedTopicRegex": ""},
    ):
        assert succeeds(member.join(**left_out))
        group.describe()


def test_a_name_that_no_topic_could_have_is_passed_over(both):
    member = Polling(Group(both, both.topic(1)), "a")
    member.topics += [" refunds", "", "..", "é", "x" * 250, unique("absent")]
    member.join()
    assert member.partitions == [0]
    member.group.describe()


def test_an_earlier_epoch_counts_only_from_a_member_that_has_missed_one_answer(both):
    group = Group(both, both.topic(2))
    first, second = pair_of(group)
    second.leave()
    first.ask()
    assert first.ask().ErrorCode == "FENCED_MEMBER_EPOCH"
    too_many = [{"TopicId": group.topic.TopicId, "Partitions": [0, 7]}]
    assert first.ask(TopicPartitions=too_many).ErrorCode == "FENCED_MEMBER_EPOCH"
    assert first.ask(MemberEpoch=first.epoch - 1, **first.everything()).ErrorCode != "NONE"
    first.heartbeat(**first.everything())
    assert first.partitions == [0, 1]
    first.join()
    group.describe()


def test_a_static_member_is_succeeded_only_once_it_has_left(both):
    group = Group(both, both.topic(2))
    _, second = pair_of(group, instances=("east", "west"))
    successor = Polling(group, "c", "west")
    assert successor.join().ErrorCode == "UNRELEASED_INSTANCE_ID"
    assert second.ask(InstanceId="east").ErrorCode == "FENCED_INSTANCE_ID"
    second.leave()
    assert group.describe().GroupState == "Reconciling"
    second.heartbeat()
    second.commit(1)
    successor.join()
    assert (successor.partitions, group.describe().GroupState) == ([1], "Stable")
    for step in (second.heartbeat, second.leave, lambda: second.commit(1)):
        step()
    assert succeeds(successor.ask(MemberEpoch=-1))


def test_a_commit_needs_an_epoch_since_which_the_member_has_had_the_partition(both):
    group, unread = Group(both, both.topic(2)), both.topic(1)
    first, second = pair_of(group)
    earlier, stale = first.epoch - 1, "STALE_MEMBER_EPOCH"
    assert first.commit(0, epoch=earlier) == first.commit(0, topic=unread) == ["NONE"]
    assert first.commit(0, 1, epoch=earlier) == [stale] * 2
    assert first.commit(0, epoch=earlier, topic=unread) == [stale]
    assert first.commit(0, epoch=first.epoch + 1) == second.commit(1, epoch=earlier) == [stale]
    assert first.commit(0, version=8) == ["UNSUPPORTED_VERSION"]
    epochs = (earlier, first.epoch, first.epoch + 1, -1)
    for member, epoch in itertools.product(("a", "nobody", "", None), epochs):
        asked = {"GroupId": group.name, "MemberId": member, "MemberEpoch": epoch, "Topics": None}
        both.send("OffsetFetch", 9, group.coordinator, Groups=[asked])
    with both.differing(
        OWNERS_COMMIT, r"Partitions\[1\].ErrorCode: 'NONE' != 'STALE_MEMBER_EPOCH'"
    ):
        first.commit(0, 1)
    first.heartbeat()
    group.describe()


def test_a_pattern_has_the_syntax_of_re2(both):
    prefix = unique("orders")
    topic = both.topic(1, name=both.name(f"{prefix}-eu"))
    both.topic(1, name=both.name(f"{prefix}-27"))

    def is_resolved(answer):
        """Kafka matches a pattern in the background."""
        return not succeeds(answer) or bool(answer.Assignment.TopicPartitions)

    valid = [r"@-\p{Ll}+-.*", r"\Q@-\E[^\pN]*-.*", r"(?i)@-[[:upper:]]{2}.*"]
    for pattern in [*valid, "@-(", r"@\p{X}", r"@(a)\1"]:
        group, regex = Group(both, topic), pattern.replace("@", prefix)
        joining = Polling(group, "a").everything() | {"SubscribedTopicNames": None}
        answer = group.send(
            HEARTBEAT, 1, until=is_resolved, MemberId="a", SubscribedTopicRegex=regex, **joining
        )
        assert succeeds(answer) == (pattern in valid)
        group.describe()


def test_a_seeded_sequence_of_heartbeats(both, rng):
    topics = [both.topic(5), both.topic(2)]
    group, members = Group(both, topics[0]), {}
    for count in range(150):
        slot = rng.randrange(4)
        if not (member := members.get(slot)):
            id, instance = f"{rng.randrange(100)}-{count}", f"host-{slot}" if slot < 2 else None
            member = members[slot] = Polling(group, id, instance)
            answer = member.join()
        elif (step := rng.random()) < 0.08:
            members.pop(slot).leave()
            group.describe()
            continue
        elif step < 0.16:
            member.topics = [it.Name for it in rng.sample(topics, rng.randint(1, 2))]
            answer = member.heartbeat(SubscribedTopicNames=member.topics)
        elif step < 0.2 and not member.instance:
            answer = member.join()
        elif step < 0.26:
            member.ask()
            answer = member.heartbeat(**member.everything())
        else:
            answer = member.heartbeat() if step < 0.5 else member.report()
        assert not both.differences
        if not succeeds(answer):
            member.leave()
            member.join()
        group.describe()
        if member.partitions:
            member.commit(*member.partitions, epoch=member.epoch - rng.randrange(2))


@pytest.mark.locked
def test_a_member_needs_rights_on_its_group_and_topics(both):
    group = Group(both, both.topic(1))
    alice, member = both.connect(login=USER), Polling(group, "a")
    joining = member.everything() | {"GroupId": group.name, "MemberId": "a"}
    assert alice.send(HEARTBEAT, 1, **joining).ErrorCode == "GROUP_AUTHORIZATION_FAILED"
    alice.send(HEARTBEAT, 1, **joining | {"MemberEpoch": -3})
    alice.send(DESCRIBE, 1, GroupIds=[group.name, ""])
    read = {"ResourceType": 3, "ResourceName": group.name, "ResourcePatternType": 3}
    read |= {"Principal": f"User:{USER[0]}", "Host": "*", "Operation": 3, "PermissionType": 3}
    both.send("CreateAcls", 3, Creations=[read])

    def has_right(answer):
        return answer.ErrorCode != "GROUP_AUTHORIZATION_FAILED"

    assert alice.send(HEARTBEAT, 1, has_right, **joining).ErrorCode == "TOPIC_AUTHORIZATION_FAILED"
    assert succeeds(alice.send(HEARTBEAT, 1, **joining | {"SubscribedTopicNames": []}))
    alice.send(DESCRIBE, 1, GroupIds=[group.name], IncludeAuthorizedOperations=True)
    member.join()
    described = alice.send(DESCRIBE, 1, GroupIds=[group.name]).Groups[0]
    assert described.ErrorCode == "TOPIC_AUTHORIZATION_FAILED"
