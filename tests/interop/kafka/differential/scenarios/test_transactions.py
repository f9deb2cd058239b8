"""Transactions, with one epoch for a producer and with one for each transaction."""

import copy
import uuid

import pytest

from differential.accepted import ANY_NODE_COORDINATES, LATE_REQUESTS, MARKERS
from differential.both import unique
from differential.pair import half
from differential.producers import ENDED, Transactor, describe_producers, produce
from differential.side import succeeds
from differential.wire import Message

in_both_styles = pytest.mark.parametrize("is_old", [True, False], ids=["old", "new"])


def compare_ends(both, topic):
    for partition in topic.Partitions:
        end = {"PartitionIndex": partition.PartitionIndex, "Timestamp": -1}
        asked = {"ReplicaId": -1, "Topics": [{"Name": topic.Name, "Partitions": [end]}]}
        for level in (0, 1):
            both.send("ListOffsets", 3, partition.LeaderId, IsolationLevel=level, **asked)


def compare_offsets(both, group, topic):
    asked = {"GroupId": group, "Topics": [{"Name": topic.Name, "PartitionIndexes": [0]}]}
    both.send("OffsetFetch", 7, both.coordinator(group), RequireStable=True, **asked)


def try_everything(producer, group, topic):
    """Requests that are all to be refused."""
    if producer.is_old:
        for version in producer.both.versions("AddPartitionsToTxn"):
            producer.add(topic.Name, version=version)
        for version in producer.both.versions("AddOffsetsToTxn"):
            producer.ask("AddOffsetsToTxn", version, GroupId=group)
    producer.write(topic)
    for version in producer.both.versions("TxnOffsetCommit"):
        if (version < 5) == producer.is_old:
            producer.commit_offset(group, topic, {"CommittedOffset": 1}, version)
    for version in range(5) if producer.is_old else [5]:
        producer.ask("EndTxn", version, Committed=True)


def test_every_version_commits_and_aborts(both):
    topic, group = both.topic(), unique("group")
    for version in both.versions("TxnOffsetCommit"):
        producer = Transactor(both, version < 5)
        producer.init(min(version, 5), ProducerId=-1, ProducerEpoch=-1)
        for commits in (True, False):
            if producer.is_old:
                producer.add(topic.Name, version=min(version, 3))
                producer.ask("AddOffsetsToTxn", version, GroupId=group)
            producer.write(topic)
            producer.commit_offset(group, topic, {"CommittedOffset": version + commits}, version)
            compare_offsets(both, group, topic)
            compare_ends(both, topic)
            producer.end(commits, min(version, 5))
        compare_offsets(both, group, topic)


def test_a_transactional_id_is_refused_for_its_name_or_timeout(both):
    producer = Transactor(both, True)
    for version in both.versions("InitProducerId"):
        for timeout in (0, -1, 1 << 30):
            producer.init(version, TransactionTimeoutMs=timeout)
    for claim in [{"TransactionalId": ""}, {"ProducerId": -1}, {"ProducerEpoch": -1}]:
        producer.init(**claim)
    for api in ("EndTxn", "AddOffsetsToTxn"):
        producer.ask(api, 3, TransactionalId="", **({"GroupId": "g"} if api != "EndTxn" else {}))


def test_a_producer_asks_for_its_next_epoch_and_repeats_that(both):
    topic, producer = both.topic(), Transactor(both, True)
    first = copy.copy(producer)
    producer.init()
    first.ask("InitProducerId", 4, TransactionTimeoutMs=60_000)
    producer.init()
    for version in (3, 4):
        first.ask("InitProducerId", version, TransactionTimeoutMs=60_000)
    producer.init(ProducerId=producer.id + 5000)
    producer.put(topic)
    producer.init()
    producer.describe(*ENDED)
    compare_ends(both, topic)


@in_both_styles
@pytest.mark.parametrize("is_open", [True, False], ids=["open", "ended"])
def test_a_successor_fences_a_producer(both, is_old, is_open):
    topic, group, zombie = both.topic(), unique("group"), Transactor(both, is_old)
    zombie.put(topic)
    if not is_open:
        zombie.end(True)
    successor = Transactor(both, is_old, zombie.name)
    successor.describe(*ENDED)
    try_everything(zombie, group, topic)
    successor.put(topic)
    try_everything(zombie, group, topic)
    successor.end(True)
    describe_producers(both, topic)
    compare_ends(both, topic)


@in_both_styles
def test_a_claim_that_was_never_given_out_is_refused(both, is_old):
    topic, group, producer = both.topic(), unique("group"), Transactor(both, is_old)
    other = Transactor(both, is_old)
    for change in [{"id": other.id}, {"epoch": 9}, {"name": unique("id")}]:
        stranger = copy.copy(producer)
        vars(stranger).update(change)
        stranger.coordinator = both.transaction_coordinator(stranger.name)
        try_everything(stranger, group, topic)
    stranger.describe()


@in_both_styles
def test_an_end_is_repeated_reversed_or_has_nothing_to_end(both, is_old):
    topic, version = both.topic(), 3 if is_old else 5
    for commits in (True, False):
        producer = Transactor(both, is_old)
        producer.end(commits)
        producer.put(topic)
        before = copy.copy(producer)
        producer.end(commits)
        for again in (commits, not commits):
            before.ask("EndTxn", version, Committed=again)
        producer.end(commits)
        producer.end(not commits)


def test_what_was_not_added_or_has_ended_takes_nothing(both):
    topic, group, producer = both.topic(2), unique("group"), Transactor(both, True)
    producer.write(topic)
    producer.commit_offset(group, topic, {"CommittedOffset": 1})
    producer.add(topic.Name, 0, 7)
    producer.add(both.name(), 0)
    producer.describe()
    producer.put(topic)
    producer.write(topic, 1)
    producer.commit_offset(group, topic, {"CommittedOffset": 1})
    produce(both, topic, producer.batch(topic, Attributes=0))
    produce(both, topic, producer.batch(topic))
    producer.end(False)
    producer.write(topic)
    producer.put(topic)
    producer.end(True)
    compare_ends(both, topic)


@in_both_styles
def test_bad_offsets_are_refused(both, is_old):
    topic, group, producer = both.topic(), unique("group"), Transactor(both, is_old)
    producer.put_offset(group, topic, 1)
    missing = Message(topic, Name=both.name(), TopicId=uuid.UUID(int=7))
    for version in [3] if is_old else range(5, both.versions("TxnOffsetCommit").stop):
        producer.commit_offset(group, missing, {}, version)
        producer.commit_offset(group, topic, {"PartitionIndex": 3}, version)
        producer.commit_offset(group, topic, {"CommittedMetadata": "x" * 5000}, version)
        member = {"MemberId": "nobody", "GenerationIdOrMemberEpoch": 3}
        producer.commit_offset(group, topic, {}, version, **member)
        if not is_old:
            producer.commit_offset(unique("group"), topic, {}, version, **member)
    producer.end(True)
    compare_offsets(both, group, topic)


@in_both_styles
def test_a_transaction_times_out(both, is_old):
    topic, group, producer = (
        both.topic(),
        unique("group"),
        Transactor(both, is_old, timeout_ms=1500),
    )
    producer.put(topic)
    producer.describe("CompleteAbort")
    try_everything(producer, group, topic)
    producer.end(False)
    producer.init()
    producer.put(topic)
    producer.end(True)
    compare_ends(both, topic)


@in_both_styles
def test_a_transaction_outlives_a_partitions_leader(both, is_old):
    topic, producer = both.topic(), Transactor(both, is_old)
    first = producer.batch(topic)
    producer.put(topic)
    topic = both.elect(topic)
    producer.coordinator = both.transaction_coordinator(producer.name)
    producer.send(topic, first)
    producer.write(topic)
    describe_producers(both, topic)
    producer.end(True)
    compare_ends(both, topic)


@pytest.mark.long
@in_both_styles
def test_a_transaction_outlives_its_coordinator(both, is_old):
    topic, producer = both.topic(), Transactor(both, is_old)
    for commits in (True, False):
        producer.put(topic)
        producer.coordinator = both.elect_coordinator(producer.name, is_transactional=True)
        topic = both.await_topic(topic.Name)
        producer.describe()
        producer.end(commits)
    compare_ends(both, topic)


def test_another_node_is_asked_than_the_coordinator(both):
    producer = Transactor(both, True)
    producer.coordinator = both.other_than(producer.coordinator)
    with both.differing(ANY_NODE_COORDINATES, "'NOT_COORDINATOR' != 'INVALID_TXN_STATE'"):
        producer.end(True)


@in_both_styles
def test_a_transaction_outlives_its_topic(both, is_old):
    topic, producer = both.topic(), Transactor(both, is_old)
    producer.put(topic)
    both.delete_topic(topic.Name)
    producer.end(False)
    topic = both.topic(name=topic.Name)
    producer.put(topic)
    producer.end(True)
    compare_ends(both, topic)


def test_an_end_on_a_connection_that_was_left_could_be_a_late_one(both):
    topic, producer = both.topic(), Transactor(both, True)
    left = both.connect(producer.coordinator)
    producer.put(topic)
    producer.end(True)
    producer.put(topic)
    with both.differing(LATE_REQUESTS, "'NONE' != 'CONCURRENT_TRANSACTIONS'"):
        left.start("EndTxn", 3, Committed=True, **producer.claim)()
    left.send("EndTxn", 3, Committed=True, **producer.claim)
    producer.describe("CompleteCommit")
    compare_ends(both, topic)


def test_a_marker_where_nothing_was_written(both):
    topic, producer = both.topic(), Transactor(both, True)
    producer.add(topic.Name)
    producer.end(True)
    compare_ends(both, topic)
    producer.add(topic.Name)
    producer.end(False)
    producer.put(topic)
    producer.end(True)
    compare_ends(both, topic)


def test_an_operator_aborts_a_transaction_in_a_partition(both):
    def mark(version, producer, name, index=0, to=None, **fields):
        marker = {
            "ProducerId": producer.id,
            "ProducerEpoch": producer.epoch,
            "CoordinatorEpoch": 99,
        }
        marker["Topics"] = [{"Name": name, "PartitionIndexes": [index]}]
        both.send("WriteTxnMarkers", version, to or leader, Markers=[marker | fields])

    topic = both.topic()
    leader = topic.Partitions[0].LeaderId
    for version in both.versions("WriteTxnMarkers"):
        producer = Transactor(both, True)
        producer.init()
        producer.put(topic)
        mark(version, producer, both.name())
        mark(version, producer, topic.Name, 3)
        mark(version, producer, topic.Name, to=both.other_than(leader))
        mark(version, producer, topic.Name, ProducerEpoch=0)
        mark(version, producer, topic.Name)
        compare_ends(both, topic)
    with both.differing(MARKERS, "'NONE' != 'INVALID_REQUEST'"):
        mark(version, producer, topic.Name, TransactionResult=True)


def test_transactions_are_listed_and_described(both):
    topic, prefix = both.topic(), unique("listed")
    producers = [Transactor(both, True, f"{prefix}-{n}") for n in range(3)]
    for producer in producers[1:]:
        producer.put(topic)
    producers[2].end(True)
    for producer in producers:
        producer.describe()
    ids = [it.id for it in producers]
    filters = [
        {},
        {"StateFilters": ["Ongoing", "Empty", "Dead", "Odd"]},
        {"DurationFilter": 0},
        {"DurationFilter": 1 << 40},
        {"TransactionalIdPattern": f"{prefix}-[01]"},
        {"TransactionalIdPattern": prefix},
        {"TransactionalIdPattern": ""},
        {"TransactionalIdPattern": "("},
    ]
    for version in both.versions("ListTransactions"):
        for fields in filters:
            fields = {"ProducerIdFilters": ids} | fields
            answers = [list_all(both, side, version, fields) for side in both.sides]
            both.judge("ListTransactions", version, fields, *answers)
    producers[1].end(False)
    both.send("DescribeTransactions", 0, TransactionalIds=[""])


def list_all(both, side, version, fields):
    """Each node lists what it coordinates, so their answers are joined."""
    cluster = both.sides[side]
    fields = half(fields, side)
    answers = [cluster.ask(it, "ListTransactions", version, **fields) for it in cluster.addresses]
    states = [state for answer in answers for state in answer.TransactionStates]
    return Message(answers[0], TransactionStates=states)


@in_both_styles
def test_any_mix_of_writes_offsets_ends_and_restarts(both, rng, is_old):
    topic, group = both.topic(2), unique("group")
    producers, opened = [Transactor(both, is_old) for _ in range(2)], set()
    for step in range(50):
        number = rng.randrange(2)
        producer = producers[number]
        match rng.choices(["write", "offset", "end", "restart"], [6, 2, 4, 1])[0]:
            case "write":
                assert succeeds(producer.put(topic, rng.randrange(2), rng.randint(1, 3)))
                opened.add(number)
            case "offset":
                producer.put_offset(f"{group}-{number}", topic, step)
                opened.add(number)
            case "end" if number in opened:
                producer.end(rng.random() < 0.6)
                opened.remove(number)
            case "restart":
                producers[number] = Transactor(both, is_old, producer.name)
                opened.discard(number)
        compare_ends(both, topic)
        compare_offsets(both, f"{group}-{number}", topic)
