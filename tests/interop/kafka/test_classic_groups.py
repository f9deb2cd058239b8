"""Where a classic group of Millrace's does better than one of Kafka's, seen through librdkafka."""

import pytest
from confluent_kafka import Consumer
from harness.clients import poll, unique
from harness.waiting import await_equal

pytestmark = pytest.mark.millrace_only


def await_counts(expected: list[int], consumers: list[Consumer]) -> None:
    def counts() -> list[int]:
        for consumer in consumers:
            poll(consumer)
        return [len(consumer.assignment()) for consumer in consumers]

    await_equal("the group to settle", expected, counts)


def test_consumers_that_start_together_rebalance_once(clients):
    topic, group, assigned = clients.topic(partitions=2), unique("group"), []
    consumers = [clients.consumer(group) for _ in range(2)]
    for consumer in consumers:
        consumer.subscribe([topic], on_assign=lambda _, share: assigned.append(len(share)))
    await_counts([1, 1], consumers)
    assert assigned == [1, 1]


def test_static_members_that_restart_with_one_more_topic_get_it(clients):
    old, new, group = clients.topic(partitions=2), clients.topic(partitions=2), unique("group")

    def start(instance: str, topics: list[str]) -> Consumer:
        settings = {"group.instance.id": instance, "heartbeat.interval.ms": 300}
        consumer = clients.consumer(group, settings)
        consumer.subscribe(topics)
        return consumer

    consumers = [start(instance, [old]) for instance in "ab"]
    await_counts([1, 1], consumers)
    for consumer in consumers:
        consumer.close()
    await_counts([2, 2], [start(instance, [old, new]) for instance in "ab"])
