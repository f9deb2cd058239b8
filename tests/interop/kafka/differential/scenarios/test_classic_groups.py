"""FindCoordinator, the calls of a classic group's members, and those that administer groups."""

import pytest

from differential.accepted import ANY_NODE_COORDINATES, NAME_LIMITS, STATIC_SUBSCRIPTION
from differential.both import unique
from differential.brokers import USER
from differential.classic import Group, Member, at, subscription
from differential.side import errors, succeeds


def pair_in(group, **options):
    members = [Member(group, name, **options) for name in ("leader", "follower")]
    group.settle(*members)
    return members


def protocols(*names):
    return [{"Name": name, "Metadata": subscription(note=name)} for name in names]


def test_a_coordinator_is_found_for_any_group_and_transactional_id(both):
    both.coordinator(key := unique("key"))
    both.transaction_coordinator(key)
    for version in both.versions("FindCoordinator"):
        for name, kind in [(key, 0), ("", 0), ("x" * 300, 0), (key, 1), (key, 2), (key, 9)]:
            both.send("FindCoordinator", version, Key=name, KeyType=kind, CoordinatorKeys=[name])
        for keys in ([], [key, "other", key]):
            both.send("FindCoordinator", version, Key=key, CoordinatorKeys=keys)


def test_members_join_sync_and_leave_at_every_version(both):
    for version in both.versions("JoinGroup"):
        group = Group(both)
        leader, follower = pair_in(group, version=version)
        assert succeeds(follower.sync(version=min(version, 5)))
        assert follower.heartbeat(min(version, 4)) == "NONE"
        assert follower.join().GenerationId == 2
        group.describe(version=min(version, 6))
        assert succeeds(leader.leave(min(version, 5)))
        assert follower.heartbeat(min(version, 4)) == "REBALANCE_IN_PROGRESS"
        follower.sync(version=min(version, 5))
        group.describe(version=min(version, 6))
        assert follower.join().Leader == follower.id
        group.describe(version=min(version, 6))
        follower.leave(min(version, 5))
        follower.leave(min(version, 5))
        group.describe(version=min(version, 6))


def test_a_join_that_can_never_succeed_gets_its_real_refusal(both):
    group, absent = Group(both), Group(both)
    leader, _ = pair_in(group)
    for version in both.versions("JoinGroup"):
        member = Member(group, "late", version)
        for change in (
            {"GroupId": ""},
            {"GroupId": "", "SessionTimeoutMs": 0},
            *({"SessionTimeoutMs": timeout} for timeout in (-1, 999, 1_800_001)),
            *({"ProtocolType": kind} for kind in ("", "connect")),
            *({"Protocols": protocols(*names)} for names in ([], ["sticky"])),
            {"MemberId": "unknown"},
            {"MemberId": "x" * 300},
            {"MemberId": "unknown", "ProtocolType": "connect"},
            {"MemberId": leader.id, "Protocols": protocols("sticky")},
        ):
            assert errors(member.try_join(**change)) - {"MEMBER_ID_REQUIRED"}
        Member(absent, "lost", version).try_join(MemberId="unknown")
        Member(Group(both), "first", version).try_join(Protocols=[])
    assert leader.heartbeat() == "NONE"
    absent.describe()


def test_a_member_must_say_who_it_is_and_name_the_present_generation(both):
    group, absent = Group(both), Group(both)
    leader, follower = pair_in(group, static=True)
    for change in (
        {"GenerationId": 1},
        {"GenerationId": 3},
        {"GenerationId": -1},
        {"MemberId": ""},
        {"MemberId": "unknown"},
        {"MemberId": "unknown", "GroupInstanceId": None},
        {"GroupInstanceId": "unknown"},
        {"GroupInstanceId": leader.instance},
        {"GroupInstanceId": None},
        {"GroupId": ""},
    ):
        for version in both.versions("Heartbeat"):
            follower.heartbeat(version, **change)
        for version in both.versions("SyncGroup"):
            follower.sync(version=version, **change)
    for field in ("ProtocolType", "ProtocolName"):
        for value in ("other", "", None):
            follower.sync(**{field: value})
    lost = Member(absent, "lost")
    lost.id = "unknown"
    lost.heartbeat()
    lost.sync()
    for version in both.versions("LeaveGroup"):
        lost.leave(version)
        group.send("LeaveGroup", version, GroupId="", Members=[follower.names()])
        follower.leave(version, MemberId="unknown")
        follower.leave(version, MemberId="", GroupInstanceId=None)
        follower.leave(version, MemberId="", GroupInstanceId="unknown")
        group.send("LeaveGroup", version, Members=[])
    by_instance = {"MemberId": "", "GroupInstanceId": follower.instance}
    group.send("LeaveGroup", 5, Members=[by_instance, {"MemberId": "unknown"}, leader.names()])
    group.await_state("Empty", 0)


def test_the_protocol_is_the_first_choice_of_most_among_those_that_all_support(both):
    group, choices = Group(both), [["a", "b", "c"], ["c", "b"], ["d", "c", "b"]]
    members = [Member(group, "".join(names), Protocols=protocols(*names)) for names in choices]
    for member in members:
        member.fields["ProtocolType"] = "connect"
    group.settle(*members)
    assert group.describe().ProtocolData == "c"


def test_a_follower_waits_for_the_leaders_assignment_or_the_next_rebalance(both):
    group = Group(both)
    leader, follower = pair_in(group)
    for is_overtaken in (False, True):
        leader.start_join()
        group.await_state("PreparingRebalance", 2)
        follower.join()
        leader.finish_join()
        assert leader.join().GenerationId == follower.generation
        assert follower.heartbeat() == "NONE"
        synced = follower.start_sync()
        if is_overtaken:
            Member(group, "third").start_join()
        else:
            leader.sync(leader)
        assert succeeds(synced()) != is_overtaken


def test_a_static_member_takes_its_predecessors_place(both):
    for version in both.versions("JoinGroup")[5:]:
        group = Group(both)
        for old in pair_in(group, version=version, static=True):
            new = Member(group, old.name, version, static=True)
            new.note = "restarted"
            assert new.join().GenerationId == old.generation
            assert new.sync().Assignment == old.name.encode()
            assert old.heartbeat() == "FENCED_INSTANCE_ID"
            old.try_join()
        group.describe()


def test_a_static_member_that_restarts_with_other_topics_starts_a_rebalance(both):
    group = Group(both)
    group.settle(Member(group, "only", static=True))
    group.topics = ["added"]
    restarted = Member(group, "only", static=True)
    with both.differing(STATIC_SUBSCRIPTION, r"^JoinGroup\.(GenerationId|SkipAssignment)"):
        generation = restarted.try_join().GenerationId
    assert (generation.kafka, generation.millrace) == (1, 2)


def test_a_member_that_misses_a_rebalance_is_dropped_unless_it_is_static(both):
    group, hurried = Group(both), {"RebalanceTimeoutMs": 3000}
    static, dynamic = Member(group, "static", static=True, **hurried), Member(group, "x", **hurried)
    group.settle(static, dynamic)
    newcomer = Member(group, "new", RebalanceTimeoutMs=1)
    assert len(newcomer.join().Members) == 2
    newcomer.sync(newcomer, static)
    assert (static.heartbeat(), dynamic.heartbeat()) == ("ILLEGAL_GENERATION", "UNKNOWN_MEMBER_ID")
    static.join()
    assert static.sync().Assignment == b"static"


@pytest.mark.long
def test_a_member_that_is_silent_or_does_not_sync_is_dropped(both):
    group = Group(both)
    group.settle(Member(group, "stays"), Member(group, "silent", SessionTimeoutMs=3000))
    group.await_state("PreparingRebalance", 1)

    group = Group(both)
    leader, follower = pair_in(group, RebalanceTimeoutMs=3000)
    leader.start_join()
    group.await_state("PreparingRebalance", 2)
    follower.join()
    leader.finish_join()
    leader.sync(leader, follower)
    group.await_state("PreparingRebalance", 1)


def test_a_member_reconnects_in_the_middle_of_a_join(both):
    group = Group(both)
    leader, follower = pair_in(group)
    third = Member(group, "third")
    third.get_id()
    third.reconnect()
    third.start_join()
    group.await_state("PreparingRebalance", 3)
    third.reconnect()
    follower.start_join()
    assert len(leader.join().Members) == 3
    assert third.join().GenerationId == follower.finish_join().GenerationId == 3
    third.start_sync()
    third.reconnect()
    leader.sync(leader, follower, third)
    assert third.sync().Assignment == b"third"


def test_a_rebalance_waits_for_a_member_that_has_only_been_given_its_id(both):
    group = Group(both)
    first, second, third = (Member(group, name) for name in ("first", "second", "third"))
    for member in (second, third):
        member.get_id()
    group.await_state("Empty", 0)
    second.heartbeat()
    group.settle(first)
    first.start_join()
    group.await_state("PreparingRebalance", 1)
    second.start_join()
    group.await_state("PreparingRebalance", 2)
    assert succeeds(third.leave())
    assert first.finish_join().GenerationId == second.finish_join().GenerationId == 2
    third.try_join()


def test_a_member_with_a_long_client_id_joins(both):
    group = Group(both)
    group.settle(Member(group, "é" * 200))
    with both.differing(NAME_LIMITS, r"\.ClientId: "):
        assert group.describe().Members[0].ClientId.millrace == "é" * 127


def test_a_group_goes_on_under_another_coordinator(both):
    topic = both.topic(2)
    group = Group(both, topic)
    leader, follower = pair_in(group)
    follower.commit(at(topic, 3, -2))
    group.node = both.elect_coordinator(group.name)
    group.await_state("Stable", 2)
    assert group.committed() == [3, -2]
    for member in (leader, follower):
        member.reconnect()
        assert member.heartbeat() == "NONE"
        member.sync()
    follower.leave()
    assert leader.join().GenerationId == 3


def test_any_node_answers_for_a_group(both):
    group = Group(both)
    group.settle(member := Member(group, "only"))
    group.node = both.other_than(group.node)
    with both.differing(ANY_NODE_COORDINATES, "'NOT_COORDINATOR' != 'NONE'"):
        member.heartbeat()


def test_a_groups_name_has_1_to_255_bytes(both):
    topic, group = both.topic(), Group(both)
    for name in ("", "x" * 256, "a\nb"):
        group.name, group.node = name, both.kafka.coordinator(name, False)
        with both.differing(NAME_LIMITS, "'NONE' != 'INVALID_GROUP_ID'"):
            group.commit(at(topic, 1))


def test_groups_are_listed_described_and_deleted_in_each_state(both):
    topic = both.topic()
    absent, outside, empty, completing, stable, preparing = groups = [Group(both) for _ in range(6)]
    outside.commit(at(topic, 1))
    empty.settle(gone := Member(empty, "gone"))
    gone.leave()
    Member(completing, "only", ProtocolType="connect").join()
    pair_in(stable)
    pair_in(preparing)[1].leave()
    names = {group.name for group in groups}

    def listed(side, version, asked):
        answers = [
            side.ask(node, "ListGroups", version, succeeds, **asked) for node in side.addresses
        ]
        answers[0]["Groups"] = [it for each in answers for it in each.Groups if it.GroupId in names]
        return answers[0]

    for version in both.versions("ListGroups"):
        for asked in (
            {},
            *({"StatesFilter": states} for states in (["Empty", " stable "], ["Dead"], ["?"])),
            *({"TypesFilter": types} for types in (["Classic"], ["consumer", "share"], ["?"])),
        ):
            sides = (listed(side, version, asked) for side in both.sides.values())
            both.judge("ListGroups", version, asked, *sides)
    for version in both.versions("DescribeGroups"):
        for group in groups:
            group.describe(version=version)
        for asked in ([], [stable.name] * 2):
            both.send("DescribeGroups", version, to=stable.node, Groups=asked)
        asked = {"Groups": [stable.name], "IncludeAuthorizedOperations": True}
        both.send("DescribeGroups", version, to=stable.node, **asked)
    for version in both.versions("DeleteGroups"):
        outside.commit(at(topic, 1))
        for group in groups:
            group.delete(version)
        for asked in ([], [stable.name] * 2):
            both.send("DeleteGroups", version, to=stable.node, GroupsNames=asked)
    assert outside.committed() == []
    assert empty.describe().GroupState == absent.describe().GroupState == "Dead"


@pytest.mark.locked
def test_a_user_without_rights_is_refused(both):
    topic = both.topic()
    group = Group(both, topic)
    group.settle(member := Member(group, "only"))
    connection, named = both.connect(login=USER), {"GroupId": group.name}
    partitions = {"Name": topic.Name, "PartitionIndexes": [0]}
    for api, fields in {
        "FindCoordinator": {"Key": group.name, "CoordinatorKeys": [group.name]},
        "JoinGroup": member.request(),
        "SyncGroup": named | member.names() | member.protocol,
        "Heartbeat": named | member.names(),
        "LeaveGroup": named | {"MemberId": member.id, "Members": [member.names()]},
        "DescribeGroups": {"Groups": [group.name]},
        "DeleteGroups": {"GroupsNames": [group.name]},
        "OffsetCommit": named | {"Topics": [at(topic, 1)]},
        "OffsetFetch": named | {"Topics": [partitions], "Groups": [named | {"Topics": None}]},
        "OffsetDelete": named | {"Topics": []},
    }.items():
        for version in both.versions(api):
            assert errors(connection.send(api, version, **fields)) == {"GROUP_AUTHORIZATION_FAILED"}


class Walk:
    """Random steps of a group's members. It tracks only enough to know which requests wait."""

    def __init__(self, both, rng):
        self.rng, self.topic, self.count = rng, both.topic(2), 0
        self.group = Group(both, self.topic)
        self.members, self.gone, self.state = [], [], "Empty"

    def step(self):
        idle = [member for member in self.members if not member.joining]
        steps = [self.rejoin, self.rejoin, self.sync, self.sync, self.restart, self.leave]
        if not idle or len(self.members) < 4 and self.rng.random() < 0.15:
            self.add()
        else:
            self.rng.choice(steps)(self.rng.choice(idle))
        if self.state == "PreparingRebalance" and all(member.joining for member in self.members):
            for member in self.members:
                assert succeeds(member.finish_join())
            self.state = "CompletingRebalance" if self.members else "Empty"
        self.group.await_state(self.state, len(self.members))
        self.probe()

    def add(self):
        self.count += 1
        version = self.rng.choice(self.group.both.versions("JoinGroup"))
        static = version >= 5 and self.rng.random() < 0.5
        self.members.append(Member(self.group, f"m{self.count}", version, static))
        self.enter(self.members[-1])

    def enter(self, member):
        member.start_join()
        self.state = "PreparingRebalance"

    def rejoin(self, member):
        has_changed = self.rng.random() < 0.3
        member.note += "+" * has_changed
        is_stable_leader = self.state == "Stable" and member is self.members[0]
        if has_changed or is_stable_leader or self.state == "PreparingRebalance":
            self.enter(member)
        else:
            member.join()

    def sync(self, member):
        if self.state == "CompletingRebalance":
            member, self.state = self.members[0], "Stable"
        shares = self.rng.sample(self.members, self.rng.randint(0, len(self.members)))
        member.sync(*shares, version=self.rng.randint(0, 5))

    def restart(self, member):
        # The successor's id is not known until it is answered, so it must be the last to join.
        others_wait = all(other.joining for other in self.members if other is not member)
        if not member.instance or self.state != "Stable" and not others_wait:
            return
        successor = Member(self.group, member.name, member.version, static=True)
        self.members[self.members.index(member)] = successor
        self.gone.append(member)
        if self.state == "Stable":
            successor.join()
        else:
            self.enter(successor)

    def leave(self, member):
        # Among several, Kafka takes the next leader in the order of a hash table.
        if member is self.members[0] and len(self.members) > 2:
            return
        assert succeeds(member.leave(self.rng.randint(0, 5)))
        self.members.remove(member)
        self.gone.append(member)
        self.state = "PreparingRebalance"

    def probe(self):
        rng, topic = self.rng, self.topic
        member = rng.choice(self.members * 3 + self.gone[-2:])
        generation = member.generation + rng.choice([0, 0, 0, -1, 1])
        commit = at(topic, rng.randint(-2, 9), rng.randint(0, 9))
        member.heartbeat(rng.randint(0, 4), GenerationId=generation)
        member.commit(commit, version=rng.randint(2, 10), GenerationIdOrMemberEpoch=generation)
        if rng.random() < 0.2:
            self.group.commit(commit)
            self.group.forget(topic, 0)
        self.group.fetch(version=rng.randint(2, 10))


def test_a_group_takes_random_steps(both, rng):
    walk = Walk(both, rng)
    for _ in range(60):
        walk.step()
