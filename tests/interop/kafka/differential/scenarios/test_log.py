"""ListOffsets and OffsetForLeaderEpoch, and all reads in the states where logs differ."""

from differential.accepted import TRIMMED_RECORDS_ARE_GONE
from differential.pair import half
from differential.reading import (
    EARLIEST,
    LATEST,
    MAX_TIMESTAMP,
    epoch_end,
    fetch,
    fetch_of,
    fetch_some,
    leader,
    offsets_in,
    place,
    search,
    search_of,
    trim,
    write,
)
from differential.records import AN_HOUR_AGO, GZIP
from differential.side import repeat, succeeds
from differential.wire import Message

SPECIAL_TIMES = range(-7, 0)


def at(*times):
    return [{"Value": "v", "Timestamp": AN_HOUR_AGO + time} for time in times]


def search_all(both, topic, times, version=11):
    for timestamp in (*SPECIAL_TIMES, 0, *(AN_HOUR_AGO + time for time in times)):
        search(both, topic, timestamp, version)


def test_offsets_are_found_by_time(both):
    topic = both.topic()
    search_all(both, topic, [0])
    write(both, topic, *at(10, 30, 20))
    write(both, topic, *at(5, 40, 40), Attributes=GZIP)
    write(both, topic, *at(40, 35))
    for version in both.versions("ListOffsets"):
        search_all(both, topic, [10, 11, 31, 41], version)
        both.send("ListOffsets", version, leader(topic), **search_of(topic, -1), IsolationLevel=1)
    assert search(both, topic, MAX_TIMESTAMP).Offset == 4


def test_offsets_are_found_by_the_time_of_their_storing(both):
    topic = both.topic(configs={"message.timestamp.type": "LogAppendTime"})
    write(both, topic, *at(1, 3, 2))
    search_all(both, topic, [2])
    fetch(both, topic)


def test_a_search_of_the_wrong_place_is_refused(both):
    topic, unknown = both.topic(), Message(Name=both.name())
    follower, epoch = both.other_than(leader(topic)), topic.Partitions[0].LeaderEpoch
    twice = search_of(topic, LATEST)
    twice["Topics"][0]["Partitions"] *= 2
    for version in both.versions("ListOffsets"):
        both.send("ListOffsets", version, follower, **search_of(topic, LATEST))
        for request in (
            search_of(unknown, LATEST),
            search_of(topic, LATEST, PartitionIndex=1),
            search_of(topic, LATEST, PartitionIndex=-1),
            search_of(topic, LATEST, CurrentLeaderEpoch=epoch + 1),
            twice,
            twice | {"Topics": search_of(topic, EARLIEST)["Topics"] * 2},
            twice | {"Topics": [{"Name": topic.Name, "Partitions": []}]},
            twice | {"Topics": []},
        ):
            both.send("ListOffsets", version, leader(topic), **request)
    both.send("ListOffsets", 10, leader(topic), **search_of(topic, LATEST), IsolationLevel=2)
    for version in both.versions("OffsetForLeaderEpoch"):
        epoch_end(both, topic, epoch, version)
        epoch_end(both, topic, epoch, version, to=follower)
        epoch_end(both, unknown, epoch, version, to=1)
        for partition in (1, -1):
            epoch_end(both, topic, epoch, version, Partition=partition)


def test_reads_after_an_election(both):
    topic = both.topic()
    write(both, topic, *at(1, 2))
    old, topic = topic.Partitions[0].LeaderEpoch, both.elect(topic)
    new = topic.Partitions[0].LeaderEpoch

    def read(times=(*SPECIAL_TIMES, 0, AN_HOUR_AGO + 2, AN_HOUR_AGO + 3)):
        for timestamp in times:
            search(both, topic, timestamp)
        for epoch in (old, new, new + 1, -1):
            for version in both.versions("OffsetForLeaderEpoch"):
                epoch_end(both, topic, epoch, version)
            for offset in (0, 2, 3):
                fetch(both, topic, offset, LastFetchedEpoch=epoch)

    read()
    write(both, topic, *at(3))
    read()
    assert search(both, topic, AN_HOUR_AGO).LeaderEpoch == old
    for known in (old, new, new + 1, -2):
        for node in (leader(topic), both.other_than(leader(topic))):
            epoch_end(both, topic, old, to=node, CurrentLeaderEpoch=known)
            both.send("ListOffsets", 10, node, **search_of(topic, -1, CurrentLeaderEpoch=known))
            for version in (9, 12, 16):
                request = fetch_of(topic, place(CurrentLeaderEpoch=known))
                both.send("Fetch", version, node, until=lambda it: reaches(it, 3), **request)
    trim(both, topic, 2)
    read()
    trim(both, topic, 3)
    with both.differing(TRIMMED_RECORDS_ARE_GONE, r"^ListOffsets.* != -1$"):
        search(both, topic, MAX_TIMESTAMP)
    read(times=(EARLIEST, LATEST, 0))


def reaches(answer, end):
    return not succeeds(answer) or answer.Responses[0].Partitions[0].HighWatermark == end


def test_reads_after_a_trim_inside_a_batch(both):
    topic = both.topic()
    write(both, topic, *at(50, 10, 30, 20))
    write(both, topic, *at(15, 40))
    trim(both, topic, 2)
    with both.differing(TRIMMED_RECORDS_ARE_GONE, r"\.(Offset|Timestamp): "):
        assert search(both, topic, MAX_TIMESTAMP).Offset.millrace == 5
    for timestamp in (EARLIEST, LATEST, 0, *(AN_HOUR_AGO + it for it in (10, 25, 35, 45))):
        search(both, topic, timestamp)
    for offset in (1, 4):
        fetch(both, topic, offset)
    with both.differing(TRIMMED_RECORDS_ARE_GONE, r"Partitions\[0\]\.Records\[0\]\."):
        left = half(fetch(both, topic, 2), "millrace").Records[0].Records[:2]
    assert [record.Offset for record in left] == [2, 3]


def test_reads_after_compaction_has_removed_the_last_records_that_it_may(both):
    eager = {"segment.ms": 1, "delete.retention.ms": 0, "min.cleanable.dirty.ratio": 0}
    topic = both.topic(configs={"cleanup.policy": "compact"} | eager)
    first = [{"Key": key, "Value": "v", "Timestamp": AN_HOUR_AGO} for key in "abcd"]
    write(both, topic, *first)
    # Kafka ends a segment by its records' timestamps.
    for time, key in enumerate("ad", 1):
        write(both, topic, {"Key": key, "Value": None, "Timestamp": AN_HOUR_AGO + 10 * time})
    end = 6

    def first_left(name):
        request = half(fetch_of(topic, place(4)), name)
        answer = both.sides[name].ask(half(leader(topic), name), "Fetch", 18, **request)
        return offsets_in(answer.Responses[0].Partitions[0])[0]

    # Kafka removes tombstones only in a pass that has new records to take in.
    def have_tombstones_gone():
        nonlocal end
        write(both, topic, {"Key": str(end), "Value": "v", "Timestamp": AN_HOUR_AGO + 10 * end})
        end += 1
        return Message(Gone=all(first_left(name) == 6 for name in both.sides))

    repeat(have_tombstones_gone, lambda it: it.Gone)
    write(both, topic, {"Key": "z", "Value": None, "Timestamp": AN_HOUR_AGO + 10 * end})
    firsts = [
        offsets_in(fetch_some(both, topic, 18, fetch_of(topic, place(offset))))[:1]
        for offset in (0, 3, 4, 5, end, end + 1)
    ]
    assert firsts == [[1], [1], [6], [6], [end], []]
    search_all(both, topic, [0, 5, 30, 10 * end])


def test_reads_of_a_topic_that_is_deleted_and_created_again(both):
    old = both.topic()
    write(both, old, "a", "b")
    waiting = fetch_of(old, place(2), MaxWaitMs=500)
    both.delete_topic(old.Name)
    for version in (12, 18):
        both.send("Fetch", version, leader(old), **waiting)
    search(both, old, LATEST)
    epoch_end(both, old, 0)

    new = both.topic(name=old.Name)
    write(both, new, "c")
    assert offsets_in(fetch(both, new)) == [0]
    for version in (12, 18):
        for offset in (0, 2):
            both.send("Fetch", version, leader(new), **fetch_of(old, place(offset)))
    search_all(both, new, [0])


def test_any_sequence_of_writes_trims_and_reads(both, rng):
    topic, starts = both.topic(), [0]
    for _ in range(80):
        step, end = rng.randrange(6), starts[-1]
        if step < 2:
            records = at(*rng.choices(range(100), k=rng.randint(1, 4)))
            write(both, topic, *records, Attributes=rng.choice([0, GZIP]))
            starts.append(end + len(records))
        elif step == 2:
            trim(both, topic, rng.choice(starts[: len(starts) // 3 + 1]))
        elif step == 3:
            timestamp = rng.choice([LATEST, EARLIEST, AN_HOUR_AGO + rng.randrange(110)])
            search(both, topic, timestamp, rng.choice(both.versions("ListOffsets")))
        else:
            version, limit = rng.choice(both.versions("Fetch")), rng.randrange(600)
            asked = place(rng.randint(0, end + 1), PartitionMaxBytes=limit)
            fetch_some(both, topic, version, fetch_of(topic, asked))
