"""CreateTopics, CreatePartitions, DeleteTopics, DeleteRecords, and what a node holds."""

import uuid

import pytest

from differential.accepted import SURVIVES_A_NODE
from differential.brokers import USER
from differential.pair import MILLRACE, half
from differential.records import batch
from differential.side import errors, succeeds

PATIENCE = {"TimeoutMs": 30_000}


def new(name, partitions=1, replicas=-1, settings=(), **fields):
    configs = [{"Name": key, "Value": value} for key, value in settings]
    counts = {"NumPartitions": partitions, "ReplicationFactor": replicas}
    return {"Name": name, "Configs": configs} | counts | fields


def create(both, *topics, version=7, **fields):
    return both.send("CreateTopics", version, Topics=list(topics), **PATIENCE | fields)


def grow(both, *counts, version=3, **fields):
    topics = [{"Name": name, "Count": count, "Assignments": None} for name, count in counts]
    return both.send("CreatePartitions", version, Topics=topics, **PATIENCE | fields)


def delete(both, *names, version=6):
    topics = [name if isinstance(name, dict) else {"Name": name} for name in names]
    return both.send("DeleteTopics", version, Topics=topics, TopicNames=list(names), **PATIENCE)


def offsets(name, *asked):
    partitions = [{"PartitionIndex": index, "Offset": offset} for index, offset in asked]
    return {"Name": name, "Partitions": partitions}


def trim(both, topic, *asked, version=2, to=None):
    leader = to or topic.Partitions[0].LeaderId
    topics = [offsets(topic.Name, *asked)]
    return both.send("DeleteRecords", version, to=leader, Topics=topics, **PATIENCE)


def fill(both, topic, count):
    records = batch(*({"Key": f"k{n}", "Value": "v"} for n in range(count)))
    data = [{"Name": topic.Name, "PartitionData": [{"Index": 0, "Records": records}]}]
    leader = topic.Partitions[0].LeaderId
    assert succeeds(both.send("Produce", 9, to=leader, Acks=-1, TopicData=data, **PATIENCE))


def test_a_topic_is_created_grown_and_deleted(both):
    creating, growing, deleting = map(
        both.versions, ("CreateTopics", "CreatePartitions", "DeleteTopics")
    )
    for turn, version in enumerate(creating):
        name, growth = both.name(), growing[turn % len(growing)]
        topic = new(name, -1, -1, [("retention.ms", "1"), ("retention.ms", "9000000")])
        assert succeeds(create(both, topic, version=version, ValidateOnly=True))
        assert succeeds(create(both, topic, version=version))
        assert errors(create(both, topic, version=version)) == {"TOPIC_ALREADY_EXISTS"}
        assert succeeds(grow(both, (name, 5), version=growth, ValidateOnly=True))
        assert succeeds(grow(both, (name, 2), version=growth))
        assert errors(grow(both, (name, 2), version=growth)) == {"INVALID_PARTITIONS"}
        both.await_topic(name, 2)
        assert succeeds(delete(both, name, version=deleting[turn]))
        assert errors(delete(both, name, version=deleting[turn])) == {"UNKNOWN_TOPIC_OR_PARTITION"}


def test_a_bad_topic_is_refused_for_its_first_fault(both):
    taken, unknown = both.topic().Name, [("colour", "red")]
    by_hand = {"Assignments": [{"PartitionIndex": 0, "BrokerIds": [1]}]}
    lags = [("min.compaction.lag.ms", "2"), ("max.compaction.lag.ms", "1")]
    for version in both.versions("CreateTopics"):
        bad = [new(name) for name in ("", ".", "a b", "x" * 250, "__cluster_metadata")]
        bad += [new(both.name(), *counts) for counts in [(0, 0), (0, 4), (-2, 1), (1, -2), (1, 4)]]
        bad += [new(both.name(), 0, 0, unknown), new(taken, 0, 0, unknown)]
        bad += [new(both.name(), settings=it) for it in ([("retention.ms", None)], lags)]
        bad += [new(both.name(), 1, 1, **by_hand)]
        for only_checks in (False, True):
            answer = create(both, *bad, version=version, ValidateOnly=only_checks)
            assert "NONE" not in [it.ErrorCode for it in answer.Topics]
    assert errors(create(both, new(both.name(), 1_000_000))) == {"POLICY_VIOLATION"}


def test_a_request_that_names_a_topic_twice_leaves_it_alone(both):
    name, topic = both.name(), both.topic()
    by_id = {"Name": None, "TopicId": topic.TopicId}
    for answer in (
        create(both, new(name, 1), new(name, 5)),
        grow(both, (topic.Name, 2), (topic.Name, 3)),
        delete(both, topic.Name, topic.Name, version=5),
        delete(both, topic.Name, topic.Name),
        delete(both, by_id, by_id),
        delete(both, by_id, topic.Name),
        delete(both, by_id | {"Name": topic.Name}),
    ):
        assert errors(answer) == {"INVALID_REQUEST"}
    both.await_topic(topic.Name, 1)
    assert succeeds(create(both, new(name), ValidateOnly=True))


def test_a_topic_is_deleted_by_its_id(both):
    by_id = {"Name": None, "TopicId": both.topic().TopicId}
    assert succeeds(delete(both, by_id))
    delete(both, by_id, {"Name": None, "TopicId": uuid.uuid4()}, {"Name": None}, "a b", "")


def test_bad_growth_is_refused(both):
    name = both.topic(2).Name
    for count in (-1, 0, 1, 1_000_000):
        assert errors(grow(both, (name, count)))
    grow(both, (both.name(), 2), ("a b", 2))
    unplaced = [{"Name": name, "Count": 3, "Assignments": []}]
    both.send("CreatePartitions", 3, Topics=unplaced, **PATIENCE)


def test_a_topic_that_asks_for_two_replicas_gets_three(both):
    with both.differing(SURVIVES_A_NODE, r"ReplicationFactor: 2 != 3"):
        create(both, new(name := both.name(), 1, 2))
        create(both, placed(by_hand := both.name(), [3, 1]))
    assert len(both.millrace.describe(name, succeeds).Partitions[0].ReplicaNodes) == 3
    assert succeeds(grow_onto(both, by_hand, 2, [2, 3]))
    partitions = both.millrace.await_topic(by_hand, 2).Partitions
    assert [it.ReplicaNodes for it in partitions] == [[3, 1, 2], [2, 3, 1]]


def placed(name, *nodes, indexes=None):
    partitions = zip(indexes or range(len(nodes)), nodes, strict=True)
    given = [{"PartitionIndex": index, "BrokerIds": ids} for index, ids in partitions]
    return new(name, -1, -1, Assignments=given)


def grow_onto(both, name, count, *nodes, **fields):
    topics = [{"Name": name, "Count": count, "Assignments": [{"BrokerIds": it} for it in nodes]}]
    return both.send("CreatePartitions", 3, Topics=topics, **PATIENCE | fields)


@pytest.mark.parametrize("nodes", [[[3, 1, 2], [3, 2, 1], [2, 3, 1]], [[2], [2], [1]]])
def test_replicas_are_placed_by_hand(both, nodes):
    name = both.name()
    for only_checks in (True, False):
        topic = placed(name, nodes[1], nodes[0], indexes=[1, 0])
        topic["Configs"] = [{"Name": "min.insync.replicas", "Value": "1"}]
        assert succeeds(create(both, topic, ValidateOnly=only_checks))
    for only_checks in (True, False):
        assert succeeds(grow_onto(both, name, 3, nodes[2], ValidateOnly=only_checks))
    both.await_topic(name, 3)
    for side in both.sides.values():
        partitions = side.describe(name, succeeds).Partitions
        assert [it.ReplicaNodes for it in partitions] == nodes


def test_a_bad_placement_is_refused(both):
    wrong = [[], [1, 2, 2], [1, 2, 9], [1, 2, -1]]
    bad = [placed(both.name(), nodes) for nodes in wrong]
    bad += [placed(both.name(), [1], [1, 2, 3])]
    bad += [placed(both.name(), [1], [2], indexes=it) for it in ([0, 0], [0, 2], [-1, 0])]
    codes = [it.ErrorCode for it in create(both, *bad).Topics]
    assert codes == ["INVALID_REPLICA_ASSIGNMENT"] * len(bad)
    name = both.topic().Name
    for nodes in [*([it] for it in wrong), [[1]], [[1, 2, 3]] * 2]:
        assert errors(grow_onto(both, name, 2, *nodes)) == {"INVALID_REPLICA_ASSIGNMENT"}


def test_a_request_that_allows_no_time_does_nothing(both):
    name, topic = both.name(), both.topic().Name
    for ms in (0, -1):
        for answer in (
            create(both, new(name), new(name), new("a b"), TimeoutMs=ms),
            grow(both, (topic, 2), TimeoutMs=ms),
            both.send("DeleteTopics", 6, Topics=[{"Name": topic}], TimeoutMs=ms),
        ):
            assert errors(answer) == {"REQUEST_TIMED_OUT"}
    both.await_topic(topic, 1)
    assert succeeds(create(both, new(name), ValidateOnly=True))


def test_a_name_cannot_differ_from_another_only_in_dots_and_underscores(both):
    name = both.topic(name=both.name("a.b_c.")).Name
    for similar in (name.replace(".", "_"), name.replace("_", "."), name.replace("a.", "a_")):
        assert errors(create(both, new(similar))) == {"INVALID_TOPIC_EXCEPTION"}
    for other in (name.replace(".", "-"), name.replace(".", "_")[:-1], "a_b"):
        assert succeeds(create(both, new(other), ValidateOnly=True))


def test_records_are_deleted_up_to_an_offset(both):
    topic = both.topic()
    for version in both.versions("DeleteRecords"):
        fill(both, topic, 10)
        start = 10 * version
        for offset in (start + 3, start + 1, start + 11, -2):
            trim(both, topic, (0, offset), version=version)
        trim(both, topic, (0, start + 6), (0, start + 5), (7, 0), (-1, 0), version=version)
        trim(both, topic, version=version)
        follower = both.other_than(topic.Partitions[0].LeaderId)
        assert errors(trim(both, topic, (0, -1), version=version, to=follower))
        answer = trim(both, topic, (0, -1), version=version)
        assert answer.Topics[0].Partitions[0].LowWatermark == start + 10
        missing = [offsets(both.name(), (0, 0)), offsets("a b", (0, 0))]
        both.send("DeleteRecords", version, Topics=missing, **PATIENCE)


@pytest.mark.parametrize("policy", ["compact", "compact,delete", ""])
def test_a_topic_that_is_only_compacted_is_not_trimmed(both, policy):
    topic = both.topic(configs={"cleanup.policy": policy})
    fill(both, topic, 3)
    refusals = {"POLICY_VIOLATION"} if policy == "compact" else set()
    assert errors(trim(both, topic, (0, -1))) == refusals
    first = [{"Name": topic.Name, "Partitions": [{"PartitionIndex": 0, "Timestamp": -2}]}]
    leader = topic.Partitions[0].LeaderId
    answer = both.send("ListOffsets", 3, to=leader, ReplicaId=-1, Topics=first)
    assert answer.Topics[0].Partitions[0].Offset == (0 if refusals else 3)


def test_a_node_tells_the_size_of_its_replicas_and_of_its_disk(both):
    topic = both.topic()
    fill(both, topic, 5)
    held = [{"Topic": topic.Name, "Partitions": [0, 9]}, {"Topic": both.name(), "Partitions": [0]}]
    for version in both.versions("DescribeLogDirs"):
        both.send("DescribeLogDirs", version, Topics=[])
        answer = both.send("DescribeLogDirs", version, to=topic.Partitions[0].LeaderId, Topics=held)
    (folder,) = half(answer, MILLRACE).Results
    assert folder.TotalBytes >= folder.UsableBytes > 0
    assert folder.Topics[0].Partitions[0].PartitionSize >= 5 * len("k0v")


def test_a_partition_that_stays_is_not_listed_as_moving(both):
    asked = [{"Name": name, "PartitionIndexes": [0, 9]} for name in (both.topic().Name, "absent")]
    assert both.send("ListPartitionReassignments", 0, Topics=asked).Topics == []


def test_a_sequence_of_changes_to_topics(both, rng):
    names, sizes = [both.name() for _ in range(3)], {}
    for _ in range(20):
        chosen, count = rng.choices(names, k=rng.randint(1, 2)), rng.randint(0, 3)
        step, only_checks = rng.choice(["create", "create", "grow", "delete"]), rng.random() < 0.2
        if step == "create":
            topics = [new(name, count) for name in chosen]
            results = create(both, *topics, ValidateOnly=only_checks).Topics
        elif step == "grow":
            counts = [(name, count) for name in chosen]
            results = grow(both, *counts, ValidateOnly=only_checks).Results
        else:
            results, only_checks, count = delete(both, *chosen).Responses, False, 0
        if not only_checks:
            sizes |= {it.Name: count for it in results if it.ErrorCode == "NONE"}
    for name, count in sizes.items():
        both.await_topic(name, count) if count else both.await_deletion(name)


@pytest.mark.locked
def test_a_user_without_rights_administers_nothing(both):
    topic, absent, user = both.topic(), both.name(), both.connect(login=USER)
    names = [topic.Name, absent]
    for answer in (
        create(user, *map(new, names), new("a b")),
        grow(user, *((name, 2) for name in names)),
        delete(user, *names),
        delete(user, {"Name": None, "TopicId": topic.TopicId}),
        user.send("DeleteRecords", 2, Topics=[offsets(name, (0, 0)) for name in names]),
    ):
        assert errors(answer) == {"TOPIC_AUTHORIZATION_FAILED"}
    for version in both.versions("DescribeLogDirs"):
        assert user.send("DescribeLogDirs", version, Topics=None).Results == []
    answer = user.send("ListPartitionReassignments", 0, Topics=None)
    assert errors(answer) == {"CLUSTER_AUTHORIZATION_FAILED"}
