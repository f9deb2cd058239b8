"""confluent-kafka's consumers under the consumer protocol, and a group of them that moves to it."""

import itertools
import threading
from collections import Counter

import pytest
from confluent_kafka import TopicPartition
from harness.clients import poll, receive, result, send, unique, values
from harness.waiting import await_equal, await_true

PARTITIONS, MEMBERS = 6, 3


class Worker(threading.Thread):
    """A consumer that commits only when it gives partitions up, so a lost commit shows."""

    def __init__(self, consumer, topic: str, owners: dict, faults: list[str]):
        super().__init__(daemon=True)
        self.consumer, self.topic, self.owners, self.faults = consumer, topic, owners, faults
        self.read, self.positions, self.stopping = [], {}, threading.Event()
        self.start()

    def run(self):
        callbacks = {"on_assign": self.take, "on_revoke": self.give_up, "on_lost": self.lose}
        self.consumer.subscribe([self.topic], **callbacks)
        while not self.stopping.is_set():
            if (message := self.consumer.poll(0.05)) is None:
                continue
            if message.error():
                self.faults.append(str(message.error()))
            else:
                self.positions[message.partition()] = message.offset() + 1
                self.read.append(int(message.value()))
        self.consumer.close()

    def take(self, _, partitions):
        for each in partitions:
            if self.owners.setdefault(each.partition, self) is not self:
                self.faults.append(f"partition {each.partition} has two owners")

    def give_up(self, _, partitions):
        read = [it.partition for it in partitions if it.partition in self.positions]
        if offsets := [TopicPartition(self.topic, id, self.positions.pop(id)) for id in read]:
            self.consumer.commit(offsets=offsets, asynchronous=False)
        for each in partitions:
            del self.owners[each.partition]

    def lose(self, _, partitions):
        self.faults.append(f"{partitions} were lost")

    def stop(self):
        self.stopping.set()
        self.join()


@pytest.mark.parametrize(
    ("strategy", "is_static"), [("range", False), ("cooperative-sticky", False), ("range", True)]
)
def test_a_group_moves_to_the_consumer_protocol_and_back(clients, request, strategy, is_static):
    topic, group, producer = clients.topic(PARTITIONS), unique("group"), clients.producer()
    owners, faults, everyone, numbers = {}, [], [], itertools.count()
    classic = {"partition.assignment.strategy": strategy, "heartbeat.interval.ms": 300}

    def start(place: int, protocol: str) -> Worker:
        settings = {"group.protocol": protocol} | (classic if protocol == "classic" else {})
        settings |= {"group.instance.id": f"host-{place}"} if is_static else {}
        everyone.append(Worker(clients.consumer(group, settings), topic, owners, faults))
        request.addfinalizer(everyone[-1].stop)
        return everyone[-1]

    def describe():
        return result(clients.admin.describe_consumer_groups([group]))

    def is_settled() -> bool:
        """Records flow while the test waits for this."""
        records = [{"partition": n % PARTITIONS, "value": str(next(numbers))} for n in range(30)]
        send(producer, topic, *records)
        assert faults == []
        is_even = Counter(owners.copy().values()) == dict.fromkeys(workers, PARTITIONS // MEMBERS)
        return is_even and all(it.read for it in workers) and describe().state.name == "STABLE"

    workers = [start(place, "classic") for place in range(MEMBERS)]
    await_true("the group to settle", is_settled)
    # From the second rebalance on, librdkafka's sticky assignments carry user data.
    for protocol, places in (("classic", 1), ("consumer", MEMBERS), ("classic", MEMBERS)):
        for place in range(places):
            workers[place].stop()
            workers[place] = start(place, protocol)
            await_true("the group to settle", is_settled)
        assert describe().type.name == protocol.upper()

    sent = next(numbers)
    await_equal("every record", sent, lambda: len({n for it in everyone for n in it.read}))
    assert (sum(len(it.read) for it in everyone), faults) == (sent, [])


def test_a_name_that_no_topic_could_have_does_not_stop_a_consumer(clients):
    topic, consumer = (
        clients.topic(),
        clients.consumer(unique("group"), {"group.protocol": "consumer"}),
    )
    send(clients.producer(), topic, {"value": "hello"})
    consumer.subscribe([topic, " refunds"])
    assert values(receive(consumer, 1)) == ["hello"]
    assert poll(consumer) == []
