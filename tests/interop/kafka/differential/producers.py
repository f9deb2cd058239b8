"""A producer that keeps its id, epoch and sequences as a client does."""

from collections import Counter
from typing import Any

from differential.both import TRANSIENT, Both, unique
from differential.records import TRANSACTIONAL, batch
from differential.side import errors, succeeds
from differential.wire import Message

ENDED = ("CompleteCommit", "CompleteAbort", "Empty")


def produce_fields(topic: Message, records: Any, index: int = 0, **fields: Any) -> dict[str, Any]:
    partitions = [{"Index": index, "Records": records}]
    data = [{"Name": topic.Name, "TopicId": topic.TopicId, "PartitionData": partitions}]
    return {"TransactionalId": None, "Acks": -1, "TimeoutMs": 30_000, "TopicData": data} | fields


def produce(
    both: Both, topic: Message, records: Any, version: int = 11, index: int = 0, **fields: Any
) -> Message:
    """Writes to a partition's leader. A client repeats a write that got NOT_ENOUGH_REPLICAS."""
    fields = {
        "to": topic.Partitions[index % len(topic.Partitions)].LeaderId,
        "until": lambda it: not errors(it) & {"NOT_ENOUGH_REPLICAS", *TRANSIENT},
    } | produce_fields(topic, records, index, **fields)
    return both.send("Produce", version, **fields)


def describe_producers(both: Both, topic: Message, index: int = 0) -> Message:
    asked = [{"Name": topic.Name, "PartitionIndexes": [index]}]
    return both.send("DescribeProducers", 0, topic.Partitions[index].LeaderId, Topics=asked)


class Producer:
    """An idempotent one."""

    def __init__(self, both: Both):
        self.both, self.sequences = both, Counter[tuple[str, int]]()
        self.id: Any = -1
        self.epoch: Any = -1
        self.init()

    def init(self) -> Message:
        answer = self.both.send("InitProducerId", 4, until=succeeds, TransactionalId=None)
        return self.adopt(answer)

    def adopt(self, answer: Message) -> Message:
        if succeeds(answer):
            self.id, self.epoch = answer.ProducerId, answer.ProducerEpoch
            self.sequences.clear()
        return answer

    def batch(self, topic: Message, index: int = 0, count: int = 1, **header: Any) -> Any:
        """Its next batch, unless `header` says otherwise."""
        own = {"ProducerId": self.id, "ProducerEpoch": self.epoch}
        own["BaseSequence"] = self.sequences[topic.Name, index]
        return batch(*["value"] * count, **own | header)

    def send(self, topic: Message, records: Any, index: int = 0) -> Message:
        return produce(self.both, topic, records, index=index)

    def write(self, topic: Message, index: int = 0, count: int = 1) -> Message:
        answer = self.send(topic, self.batch(topic, index, count), index)
        self.sequences[topic.Name, index] += count * succeeds(answer)
        return answer


class Transactor(Producer):
    """`is_old` is whether it keeps one epoch, as librdkafka does, and Java before 4.0."""

    def __init__(self, both: Both, is_old: bool, name: str = "", timeout_ms: int = 60_000):
        self.name, self.is_old, self.timeout_ms = name or unique("id"), is_old, timeout_ms
        self.coordinator = both.transaction_coordinator(self.name)
        super().__init__(both)

    @property
    def claim(self) -> dict[str, Any]:
        return {"TransactionalId": self.name, "ProducerId": self.id, "ProducerEpoch": self.epoch}

    def ask(self, api: str, version: int, **fields: Any) -> Message:
        return self.both.send(api, version, self.coordinator, **self.claim | fields)

    def init(self, version: int = 4, **fields: Any) -> Message:
        fields = {"TransactionTimeoutMs": self.timeout_ms} | fields
        return self.adopt(self.ask("InitProducerId", version, **fields))

    def batch(self, topic: Message, index: int = 0, count: int = 1, **header: Any) -> Any:
        return super().batch(topic, index, count, **{"Attributes": TRANSACTIONAL} | header)

    def send(self, topic: Message, records: Any, index: int = 0) -> Message:
        version = 11 if self.is_old else 12
        return produce(self.both, topic, records, version, index, TransactionalId=self.name)

    def add(self, topic: str, *indexes: int, version: int = 3, **claim: Any) -> Message:
        fields = {f"V3AndBelow{name}": value for name, value in (self.claim | claim).items()}
        fields["V3AndBelowTopics"] = [{"Name": topic, "Partitions": list(indexes or [0])}]
        return self.both.send("AddPartitionsToTxn", version, self.coordinator, **fields)

    def put(self, topic: Message, index: int = 0, count: int = 1) -> Message:
        """Writes, after any request that must come first."""
        if self.is_old:
            self.add(topic.Name, index)
        return self.write(topic, index, count)

    def commit_offset(
        self, group: str, topic: Message, offset: dict[str, Any], version: int = -1, **fields: Any
    ) -> Message:
        version = version if version >= 0 else 3 if self.is_old else 5
        asked = [{"Name": topic.Name, "TopicId": topic.TopicId, "Partitions": [offset]}]
        fields = self.claim | {"GroupId": group, "Topics": asked} | fields
        return self.both.send("TxnOffsetCommit", version, self.both.coordinator(group), **fields)

    def put_offset(self, group: str, topic: Message, offset: int, version: int = -1) -> Message:
        if self.is_old:
            self.ask("AddOffsetsToTxn", 3, GroupId=group)
        return self.commit_offset(group, topic, {"CommittedOffset": offset}, version)

    def end(self, commits: bool, version: int = -1) -> Message:
        """Returns once the markers are written."""
        version = version if version >= 0 else 3 if self.is_old else 5
        answer = self.ask("EndTxn", version, Committed=commits)
        if succeeds(answer):
            self.describe(*ENDED)
        return self.adopt(answer) if version >= 5 else answer

    def describe(self, *states: str) -> Message:
        """Waits for one of the states, if any are given."""
        return self.both.send(
            "DescribeTransactions",
            0,
            self.coordinator,
            lambda it: not states or it.TransactionStates[0].TransactionState in states,
            TransactionalIds=[self.name],
        )
