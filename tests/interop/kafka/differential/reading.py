"""Short ways to write to a partition and to read it, for the scenarios about the log."""

from typing import Any

from differential.both import Both
from differential.pair import half
from differential.records import batch
from differential.side import succeeds
from differential.wire import Message

LATEST, EARLIEST, MAX_TIMESTAMP = -1, -2, -3


def leader(topic: Message, partition: int = 0) -> Any:
    return topic.Partitions[partition].LeaderId


def write(both: Both, topic: Message, *records: Any, partition: int = 0, **header: Any) -> None:
    """Stores one batch."""
    data = [{"Index": partition, "Records": batch(*records, **header)}]
    fields: dict[str, Any] = {"Acks": -1, "TimeoutMs": 30_000, "TransactionalId": None}
    fields["TopicData"] = [{"Name": topic.Name, "PartitionData": data}]
    assert succeeds(both.send("Produce", 9, to=leader(topic, partition), **fields))


def trim(both: Both, topic: Message, offset: int) -> None:
    topics = [{"Name": topic.Name, "Partitions": [{"PartitionIndex": 0, "Offset": offset}]}]
    both.send("DeleteRecords", 2, to=leader(topic), Topics=topics, TimeoutMs=30_000)


def place(offset: int = 0, partition: int = 0, **fields: Any) -> dict[str, Any]:
    return {"Partition": partition, "FetchOffset": offset, "PartitionMaxBytes": 1 << 20} | fields


def fetch_of(topic: Message, *places: dict[str, Any], **fields: Any) -> dict[str, Any]:
    """The fields of a Fetch that does not wait."""
    topics = [{"Topic": topic.Name, "TopicId": topic.TopicId, "Partitions": list(places)}]
    return {"MaxWaitMs": 0, "MinBytes": 1, "Topics": topics if places else []} | fields


def fetch(both: Both, topic: Message, offset: int = 0, version: int = 18, **fields: Any) -> Message:
    """Reads partition 0 from its leader, and returns that partition's answer."""
    request = fetch_of(topic, place(offset, **fields))
    answer = both.send("Fetch", version, to=leader(topic), **request)
    return Message(answer.Responses[0].Partitions[0])


def fetch_some(both: Both, topic: Message, version: int, request: dict[str, Any]) -> Message:
    """Compares the batches that both sides give, which is at least one if either gives any.

    A broker may stop short of the limits, as Kafka does at the end of each segment.
    """
    answers = [
        side.ask(half(leader(topic), name), "Fetch", version, **half(request, name))
        for name, side in both.sides.items()
    ]
    batches = [answer.Responses[0].Partitions[0].Records for answer in answers]
    common = max(1, min(map(len, batches)))
    for own in batches:
        del own[common:]
    return Message(both.judge("Fetch", version, request, *answers).Responses[0].Partitions[0])


def offsets_in(partition: Message) -> list[int]:
    return [record.Offset for batch in partition.Records for record in batch.Records]


def search_of(topic: Message, timestamp: int, **fields: Any) -> dict[str, Any]:
    """The fields of a ListOffsets."""
    asked = {"PartitionIndex": 0, "Timestamp": timestamp} | fields
    return {"ReplicaId": -1, "Topics": [{"Name": topic.Name, "Partitions": [asked]}]}


def search(both: Both, topic: Message, timestamp: int, version: int = 11, **fields: Any) -> Message:
    request = search_of(topic, timestamp, **fields)
    answer = both.send("ListOffsets", version, to=leader(topic), **request)
    return Message(answer.Topics[0].Partitions[0])


def epoch_end(
    both: Both, topic: Message, epoch: Any, version: int = 4, to: Any = None, **fields: Any
) -> Message:
    asked = {"Partition": 0, "LeaderEpoch": epoch} | fields
    topics = [{"Topic": topic.Name, "Partitions": [asked]}]
    node = to or leader(topic)
    answer = both.send("OffsetForLeaderEpoch", version, to=node, ReplicaId=-1, Topics=topics)
    return Message(answer.Topics[0].Partitions[0])
