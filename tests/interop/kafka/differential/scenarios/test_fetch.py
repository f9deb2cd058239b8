"""Fetch, with and without a session."""

import uuid

import pytest

from differential.reading import fetch, fetch_of, leader, offsets_in, place, write
from differential.records import GZIP
from differential.side import succeeds
from differential.wire import Message


def with_records(both):
    topic = both.topic()
    write(both, topic, "a", {"Key": "k", "Value": None, "Headers": [("h", "1"), ("h", None)]})
    write(both, topic, "c" * 300, "d" * 300, Attributes=GZIP)
    write(both, topic, "e")
    return topic


def with_batches(answer) -> list[int]:
    return [it.PartitionIndex for it in answer.Responses[0].Partitions if it.Records]


def test_batches_are_read_from_any_offset(both):
    topic = with_records(both)
    for version in both.versions("Fetch"):
        assert offsets_in(fetch(both, topic, 3, version)) == [2, 3, 4]
        for offset in (0, 5, 6, -1, -2):
            fetch(both, topic, offset, version)
        for offset in (0, 5, 6):
            request = fetch_of(topic, place(offset), IsolationLevel=1)
            both.send("Fetch", version, to=leader(topic), **request)


def test_a_response_keeps_to_its_limits_but_has_one_batch(both):
    topic = with_records(both)
    fetch(both, topic, PartitionMaxBytes=-1)
    for limit in (0, 1, 100, 150, 1000):
        fetch(both, topic, PartitionMaxBytes=limit)
        both.send("Fetch", 18, to=leader(topic), **fetch_of(topic, place(), MaxBytes=limit))


@pytest.mark.locked
def test_only_the_first_batch_of_a_response_may_pass_a_limit(both):
    topic = both.topic(3)
    for partition in range(3):
        write(both, topic, "a" * 1000, partition=partition)
    limits = {2: 1, 0: 1, 1: 5000}
    places = [place(partition=index, PartitionMaxBytes=limit) for index, limit in limits.items()]
    connection = both.connect()
    for max_bytes, served in ((1, [2]), (1, [2]), (1 << 20, [1, 2])):
        answer = connection.send("Fetch", 18, **fetch_of(topic, *places, MaxBytes=max_bytes))
        assert with_batches(answer) == served


def test_unknown_repeated_and_no_partitions_are_answered(both):
    topic = with_records(both)
    unknown = Message(Name=both.name(), TopicId=uuid.uuid4())
    illegal = Message(Name="a b", TopicId=uuid.UUID(int=0))
    empty = {"Topic": topic.Name, "TopicId": topic.TopicId, "Partitions": []}
    for version in both.versions("Fetch"):
        for request in (
            fetch_of(unknown, place()),
            fetch_of(illegal, place()),
            fetch_of(topic, place(partition=1), place(), place(partition=-1)),
            fetch_of(topic, place(0), place(4)),
            fetch_of(topic),
            fetch_of(topic, Topics=[empty]),
        ):
            both.send("Fetch", version, to=leader(topic), **request)
    for level in (2, -1):
        both.send("Fetch", 18, to=leader(topic), **fetch_of(topic, place(), IsolationLevel=level))


def test_a_follower_serves_the_clients_that_could_be_sent_to_it(both):
    topic = with_records(both)
    follower, request = both.other_than(leader(topic)), fetch_of(topic, place())

    def has_caught_up(answer):
        return not succeeds(answer) or answer.Responses[0].Partitions[0].HighWatermark == 5

    for version in both.versions("Fetch"):
        both.send("Fetch", version, to=follower, until=has_caught_up, **request)


def test_a_wait_ends_with_enough_records_an_error_or_its_time(both):
    topic = both.topic()
    connection = both.connect(leader(topic))
    for offset, min_bytes, writes in ((0, 1, 1), (1, 100, 2)):
        request = fetch_of(topic, place(offset), MaxWaitMs=120_000, MinBytes=min_bytes)
        wait = connection.start("Fetch", 18, **request)
        for _ in range(writes):
            write(both, topic, "a")
        assert len(offsets_in(wait().Responses[0].Partitions[0])) == writes
    for request in (
        fetch_of(topic, place(3), MaxWaitMs=50),
        fetch_of(topic, place(0), MaxWaitMs=50, MinBytes=1 << 20),
        fetch_of(topic, place(3), MaxWaitMs=120_000, MinBytes=0),
        fetch_of(topic, place(3), MaxWaitMs=-1),
        fetch_of(topic, place(4), MaxWaitMs=120_000),
        fetch_of(topic, MaxWaitMs=120_000),
    ):
        connection.send("Fetch", 18, **request)


@pytest.mark.long
def test_a_wait_lasts_for_over_a_minute(both):
    topic = both.topic()
    request = fetch_of(topic, place(), MaxWaitMs=600_000)
    wait = both.connect(leader(topic)).start("Fetch", 18, **request)
    for _ in range(13):
        both.send("Fetch", 18, to=leader(topic), **request | {"MaxWaitMs": 5000})
    write(both, topic, "a")
    assert offsets_in(wait().Responses[0].Partitions[0]) == [0]


class Session:
    def __init__(self, both, topic, version, *places):
        self.topic, self.version, self.epoch = topic, version, 0
        self.connection, self.id = both.connect(leader(topic)), 0
        self.id = self.fetch(*places).SessionId

    def fetch(self, *places, forget=(), **fields):
        names = {"Topic": self.topic.Name, "TopicId": self.topic.TopicId}
        forgotten = [names | {"Partitions": list(forget)}] if forget else []
        own = {"SessionId": self.id, "SessionEpoch": self.epoch, "ForgottenTopicsData": forgotten}
        request = fetch_of(self.topic, *places, **own | fields)
        answer = self.connection.send("Fetch", self.version, **request)
        self.epoch += answer.ErrorCode == "NONE"
        return answer


def test_a_session_answers_only_for_what_has_changed(both):
    topic = with_records(both)
    for end, version in enumerate(both.versions("Fetch")[3:], 5):
        session = Session(both, topic, version, place())
        assert session.id != 0
        assert session.fetch().Responses
        assert not session.fetch(place(end)).Responses
        write(both, topic, "next")
        assert offsets_in(session.fetch().Responses[0].Partitions[0]) == [end]
        session.fetch(place(end + 1), place(partition=1))
        session.fetch()
        assert not session.fetch(forget=[1, 2]).Responses
        assert session.fetch(forget=[0]).SessionId == 0
        assert session.fetch().ErrorCode == "FETCH_SESSION_ID_NOT_FOUND"


@pytest.mark.locked
def test_the_partitions_of_a_session_take_turns(both):
    topic = both.topic(3)
    for partition in range(3):
        write(both, topic, "a", partition=partition)
    session = Session(both, topic, 18, *(place(partition=index) for index in (2, 0, 1)))
    served = [with_batches(session.fetch(MaxBytes=1)) for _ in range(4)]
    assert served == [[2], [0], [1], [2]]


def test_a_session_refuses_what_is_out_of_turn_and_can_be_replaced_or_closed(both):
    topic = with_records(both)
    for version, other_version in ((12, 13), (18, 12)):
        session = Session(both, topic, version, place(5))
        for wrong in ({"SessionEpoch": 2}, {"SessionEpoch": -2}, {"SessionId": 0}):
            assert session.fetch(**wrong).ErrorCode != "NONE"
        session.version = other_version
        session.fetch()
        session.version = version
        session.fetch()
        replaced = session.fetch(place(4), SessionEpoch=0).SessionId
        session.fetch(SessionEpoch=1)
        session.fetch(place(4), SessionId=replaced, SessionEpoch=-1)
        session.fetch(SessionId=replaced, SessionEpoch=1)
        session.fetch(SessionId=0, SessionEpoch=0)


@pytest.mark.locked
def test_a_session_follows_any_sequence_of_changes(both, rng):
    topic, ends = both.topic(4), [0] * 4
    session = Session(both, topic, rng.choice(both.versions("Fetch")[3:]), place())
    for _ in range(60):
        partition = rng.randrange(4)
        if rng.random() < 0.4:
            write(both, topic, "a", "b", partition=partition)
            ends[partition] += 2
        moved = rng.sample(range(4), rng.randrange(3))
        places = [place(rng.choice([ends[it]] * 4 + [0, ends[it] + 1]), it) for it in moved]
        session.fetch(*places, forget=[partition] if partition and rng.random() < 0.3 else [])
