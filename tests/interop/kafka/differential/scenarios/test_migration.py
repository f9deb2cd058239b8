"""A running group that moves from the classic protocol to the consumer protocol, and back."""

import pytest

from differential.accepted import GENTLE_DOWNGRADE, HIDDEN_TOPICS
from differential.brokers import USER
from differential.members import Classic, Group, Polling
from differential.side import succeeds

REBALANCING = "REBALANCE_IN_PROGRESS"


def leading(member, *indexes, **fields):
    """Makes a classic group of one member, which deals itself these partitions."""
    member.join()
    member.sync(Assignments=[member.dealt(*indexes, **fields)])
    return member


def kind_of(group):
    answer = group.both.send("DescribeGroups", 6, group.coordinator, Groups=[group.name])
    return "classic" if succeeds(answer) else "consumer"


@pytest.mark.parametrize("is_cooperative", [False, True])
def test_a_group_is_upgraded_and_downgraded(both, is_cooperative):
    group = Group(both, both.topic(2))
    old, new = leading(Classic(group, is_cooperative=is_cooperative), 0, 1), Polling(group, "z")
    new.join()
    assert (kind_of(group), new.partitions) == ("consumer", [])
    group.describe()
    assert old.commit(0, 1) == ["NONE"] * 2
    assert old.sync().ErrorCode == REBALANCING
    while old.heartbeat().ErrorCode == REBALANCING:
        for step in (old.join, old.sync, new.heartbeat, group.describe):
            step()
    assert (old.partitions, new.partitions) == ([0], [1])
    assert old.commit(0, 1, epoch=old.epoch - 1) == ["ILLEGAL_GENERATION"] * 2

    new.leave()
    assert kind_of(group) == "classic"
    assert (old.heartbeat().ErrorCode, old.commit(0)) == (REBALANCING, ["NONE"])
    assert leading(old, 0, 1).partitions == [0, 1]
    assert (succeeds(old.heartbeat()), kind_of(group)) == (True, "classic")


def test_a_classic_member_joins_a_consumer_group_in_every_version(both):
    group = Group(both, both.topic(2))
    (anchor := Polling(group, "a", "anchor")).join()
    for version in both.versions("JoinGroup"):
        member = Classic(group)
        member.join(version, **member.joining(version % 4) | {"MemberId": f"m{version}"})
        for step in (anchor.heartbeat, anchor.report, member.heartbeat, member.join):
            step()
        member.sync(min(version, 5))
        assert member.partitions == [1] and succeeds(member.heartbeat(min(version, 4)))
        group.describe()
        member.leave()
        anchor.heartbeat()


def test_a_classic_members_bad_requests_are_refused(both):
    group = Group(both, both.topic(2))
    (new := Polling(group, "a")).join()
    (old := Classic(group, "east")).join()
    unshared = [old.joining()["Protocols"][0] | {"Name": "other"}]
    for fields in (
        {"ProtocolType": "connect"},
        {"Protocols": []},
        {"Protocols": unshared},
        {"GroupInstanceId": "east", "MemberId": "nobody"},
        {"GroupInstanceId": "west", "MemberId": "nobody"},
    ):
        assert not succeeds(Classic(group).join(**fields)), fields
    for fields in (
        {"GenerationId": old.epoch + 1},
        {"MemberId": "nobody"},
        {"MemberId": "nobody", "GroupInstanceId": None},
        {"GroupInstanceId": "west"},
        {"MemberId": new.id, "GenerationId": new.epoch, "GroupInstanceId": None},
    ):
        assert not succeeds(old.heartbeat(**fields)) and not succeeds(old.sync(**fields)), fields
    assert not succeeds(old.sync(ProtocolName="other"))
    assert not succeeds(old.sync(ProtocolType="connect"))
    group.describe()


def test_a_group_that_the_coordinator_cannot_assign_is_not_upgraded(both):
    topic = both.topic(1)
    custom, workers = Group(both, topic), Group(both, topic)
    leading(Classic(custom), 0, user_data=b"tasks")
    Classic(workers).join(ProtocolType="connect")
    for group in (custom, workers):
        assert Polling(group, "z").join().ErrorCode == "GROUP_ID_NOT_FOUND"
        assert kind_of(group) == "classic"


def test_an_upgrade_ends_the_round_that_members_wait_in(both):
    group = Group(both, both.topic(2))
    first, second = leading(Classic(group, "east"), 0, 1), Classic(group)
    second.id = group.send("JoinGroup", 9, **second.joining()).MemberId
    joined = both.connect(group.coordinator).start("JoinGroup", 9, **second.joining())
    first.heartbeat(until=lambda answer: answer.ErrorCode == REBALANCING)
    Polling(group, "z").join()
    assert joined().ErrorCode == REBALANCING
    for step in (first.join, first.sync, second.join, second.sync, group.describe):
        step()
    assert (first.partitions, second.partitions) == ([0], [1])


def test_a_static_member_changes_its_protocol_in_place(both):
    group = Group(both, both.topic(2))
    old, new = leading(Classic(group, "east"), 0, 1), Polling(group, "a", "east")
    new.join()
    assert (new.partitions, old.heartbeat().ErrorCode) == ([0, 1], "FENCED_INSTANCE_ID")
    (other := Polling(group, "b", "west")).join()
    for step in (new.heartbeat, new.report, other.heartbeat, new.leave):
        step()
    (back := Classic(group, "east")).join()
    back.sync()
    assert (back.partitions, group.describe().GroupState) == ([0], "Stable")


def test_a_group_is_downgraded_only_once_its_members_have_caught_up(both):
    group = Group(both, both.topic(2))
    old, new = leading(Classic(group), 0, 1), Polling(group, "z")
    new.join()
    new.leave()
    with both.differing(GENTLE_DOWNGRADE, "'ILLEGAL_GENERATION' != 'NONE'"):
        old.commit(0, 1)


@pytest.mark.locked
def test_a_group_moves_where_its_members_log_in(both):
    group = Group(both, both.topic(2))
    old, new = leading(Classic(group), 0, 1), Polling(group, "z")
    alice = both.connect(login=USER)
    describe = {"ResourceType": 3, "ResourceName": group.name, "ResourcePatternType": 3}
    describe |= {"Principal": f"User:{USER[0]}", "Host": "*", "Operation": 8, "PermissionType": 3}
    both.send("CreateAcls", 3, Creations=[describe])
    with both.differing(HIDDEN_TOPICS, r"\.Member(Metadata|Assignment): "):
        alice.send("DescribeGroups", 6, succeeds, Groups=[group.name])
    joining = new.everything() | {"GroupId": group.name, "MemberId": "y"}
    assert not succeeds(alice.send("ConsumerGroupHeartbeat", 1, **joining))
    assert kind_of(group) == "classic"

    new.join()
    while old.heartbeat().ErrorCode == REBALANCING:
        for step in (old.join, old.sync, new.heartbeat, group.describe):
            step()
    assert (kind_of(group), old.partitions, new.partitions) == ("consumer", [0], [1])
    new.leave()
    assert (kind_of(group), leading(old, 0, 1).partitions) == ("classic", [0, 1])


def test_a_seeded_sequence_of_both_protocols(both, rng):
    """Classic members are static, because `range` goes by ids, which the brokers make up."""
    group = Group(both, both.topic(6))
    members = dict.fromkeys(range(3))
    members[3] = anchor = Polling(group, "anchor")
    anchor.join()
    for count in range(120):
        member = members[slot := rng.randrange(4)]
        if not member or member is not anchor and rng.random() < 0.15:
            if isinstance(member, Polling):
                member.leave()
            instance = f"host-{slot}"
            styles = [Classic(group, instance), Classic(group, instance, is_cooperative=True)]
            member = members[slot] = rng.choice([*styles, Polling(group, f"m{count}", instance)])
            member.join()
        elif isinstance(member, Polling):
            rng.choice([member.heartbeat, member.report])()
        elif member is not anchor and rng.random() < 0.1:
            member.leave()
            members[slot] = None
            anchor.report()
        elif not succeeds(member.heartbeat()):
            member.join()
        if isinstance(members[slot], Classic) and rng.random() < 0.9:
            member.sync()
        group.describe()
        assert not both.differences
