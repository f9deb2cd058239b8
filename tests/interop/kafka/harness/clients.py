"""confluent-kafka's clients, connected to one cluster and closed when the test ends."""

import contextlib
import uuid

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from harness.waiting import PATIENCE_SECONDS, await_equal, await_true


def unique(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex[:8]}"


def result(futures: dict):
    """The outcome of an admin request about one thing."""
    (future,) = futures.values()
    return future.result(PATIENCE_SECONDS)


def send(producer: Producer, topic: str, *records: dict) -> list[Message]:
    """Returns the acknowledgements. A record is the keyword arguments of `produce`."""
    reports = []
    for record in records:
        producer.produce(topic, on_delivery=lambda *report: reports.append(report), **record)
    assert producer.flush(PATIENCE_SECONDS) == 0
    assert [error for error, _ in reports] == [None] * len(records)
    return [message for _, message in reports]


def poll(consumer: Consumer) -> list[Message]:
    messages = consumer.consume(1000, 0.05)
    assert [message.error() for message in messages if message.error()] == []
    return messages


def receive(consumer: Consumer, count: int) -> list[Message]:
    messages = []

    def received() -> int:
        messages.extend(poll(consumer))
        return min(len(messages), count)

    await_equal("records to arrive", count, received)
    return messages


def values(messages: list[Message]) -> list[str]:
    return [message.value().decode() for message in messages]


class Clients:
    def __init__(self, bootstrap: str, login: dict[str, str]):
        self._settings = {"bootstrap.servers": bootstrap, "log_level": 3} | login
        self._consumers: list[Consumer] = []
        self.admin = AdminClient(self._settings)

    def close(self) -> None:
        for consumer in self._consumers:
            # A test may have closed it already.
            with contextlib.suppress(RuntimeError):
                consumer.close()
        del self.admin

    def producer(self, settings: dict | None = None) -> Producer:
        return Producer(self._settings | {"enable.idempotence": True} | (settings or {}))

    def consumer(self, group: str, settings: dict | None = None) -> Consumer:
        defaults = {"group.id": group, "auto.offset.reset": "earliest", "enable.auto.commit": False}
        consumer = Consumer(self._settings | defaults | {"check.crcs": True} | (settings or {}))
        self._consumers.append(consumer)
        return consumer

    def topic(self, partitions: int = 1, name: str = "", config: dict | None = None) -> str:
        name = name or unique("topic")
        result(self.admin.create_topics([NewTopic(name, partitions, config=config or {})]))
        self.await_partitions(name, partitions)
        return name

    def await_partitions(self, topic: str, count: int) -> None:
        """Kafka answers an admin request before its brokers have acted on it."""

        def served() -> bool:
            if self.partition_count(topic) != count:
                return False
            ends = {TopicPartition(topic, id): OffsetSpec.latest() for id in range(count)}
            try:
                return all(f.result().offset >= 0 for f in self.admin.list_offsets(ends).values())
            except KafkaException:
                return False

        await_true(f"{count} partitions of {topic}", served)

    def renew_admin(self) -> None:
        """Call it after a node's death: librdkafka's admin client waits for a dead controller."""
        self.admin = AdminClient(self._settings)

    def partition_count(self, topic: str) -> int:
        # Asking for this topic alone could create it.
        found = self.admin.list_topics(timeout=PATIENCE_SECONDS).topics.get(topic)
        return len(found.partitions) if found else 0

    def delete_topic(self, topic: str) -> None:
        result(self.admin.delete_topics([topic]))
        await_equal(f"{topic} to go", 0, lambda: self.partition_count(topic))

    def read(self, topic: str, count: int, partitions: int = 1) -> list[Message]:
        consumer = self.consumer(unique("reader"))
        consumer.assign([TopicPartition(topic, id, 0) for id in range(partitions)])
        messages = receive(consumer, count)
        consumer.close()
        return messages

    def committed(self, group: str) -> dict[int, int]:
        """The offsets of a group that reads one topic, by partition."""
        found = result(
            self.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])
        )
        return {each.partition: each.offset for each in found.topic_partitions}
