"""What the runner does with a client of its own: it sets each job up, and checks what is stored."""

import time
from dataclasses import dataclass

from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, TopicPartition
from harness.clients import Clients, send, unique
from harness.waiting import PATIENCE_SECONDS, await_equal, await_true

# Every write starts a segment, everything is compacted at once, and tombstones soon go.
COMPACTED = {
    "cleanup.policy": "compact",
    "segment.ms": "1",
    "max.compaction.lag.ms": "100",
    "min.cleanable.dirty.ratio": "0",
    "delete.retention.ms": "100",
}


def stored(clients: Clients, topic: str, partitions: int = 1) -> list[str]:
    """The committed records as `key=value`, in each partition's order."""
    consumer = clients.consumer(unique("reference"), {"enable.partition.eof": True})
    consumer.assign([TopicPartition(topic, id, OFFSET_BEGINNING) for id in range(partitions)])
    records, ended = [], set()

    def read() -> int:
        for message in consumer.consume(10_000, 0.05):
            if not message.error():
                records.append(f"{message.key().decode()}={(message.value() or b'').decode()}")
            elif message.error().code() == KafkaError._PARTITION_EOF:
                ended.add(message.partition())
            else:
                raise KafkaException(message.error())
        return len(ended)

    await_equal(f"the end of each partition of {topic}", partitions, read)
    consumer.close()
    return records


@dataclass(frozen=True)
class Log:
    """A topic that all clients read."""

    topic: str
    holds: list[str]
    start_ms: int


def write_log(
    clients: Clients, writes: list[dict], holds: list[str], compacted=False, timed=False
) -> Log:
    topic = clients.topic(config=COMPACTED if compacted else {})
    log = Log(topic, holds, int(time.time() - 3600) * 1000)
    plain = clients.producer()
    if any("ending" in write for write in writes):
        transactional = clients.producer({"transactional.id": topic})
        transactional.init_transactions(PATIENCE_SECONDS)

    def record(text: str) -> dict:
        key, value = text.split("=")
        timestamp = {"timestamp": log.start_ms + int(value) * 1000} if timed else {}
        return {"key": key, "value": value or None} | timestamp

    for write in writes:
        records = [record(text) for text in write["records"]]
        if "ending" in write:
            transactional.begin_transaction()
            send(transactional, topic, *records)
            getattr(transactional, f"{write['ending']}_transaction")(PATIENCE_SECONDS)
        else:
            send(plain, topic, *records)
    if compacted:
        _await_removal_of_a_later_tombstone(clients)
    await_equal(f"the records of {topic}", holds, lambda: stored(clients, topic))
    return log


def _await_removal_of_a_later_tombstone(clients: Clients) -> None:
    """Nothing shows that a log's last write is due for removal, because brokers keep that write."""
    topic, producer = clients.topic(config=COMPACTED), clients.producer()
    send(producer, topic, {"key": "witness", "value": None})

    def removed() -> bool:
        # Kafka returns to a log only when the log has new records.
        send(producer, topic, {"key": "filler", "value": "1"})
        time.sleep(1)
        return "witness=" not in stored(clients, topic)

    await_true("the removal of a tombstone", removed)
