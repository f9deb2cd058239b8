"""Consumer groups of confluent-kafka consumers."""

import pytest
from confluent_kafka import Consumer
from harness.clients import poll, receive, result, send, unique, values
from harness.waiting import await_equal

CLASSIC = {"group.protocol": "classic", "heartbeat.interval.ms": 300}
STYLES = {
    "eager": CLASSIC | {"partition.assignment.strategy": "range"},
    "cooperative": CLASSIC | {"partition.assignment.strategy": "cooperative-sticky"},
    "consumer": {"group.protocol": "consumer"},
}


def await_shares(expected: list[int], *consumers: Consumer) -> None:
    def shares() -> list[int]:
        assert [message for consumer in consumers for message in poll(consumer)] == []
        return sorted(len(consumer.assignment()) for consumer in consumers)

    await_equal("the group to settle", expected, shares)


def one_for_each(partitions: int, prefix: str) -> list[dict]:
    return [{"partition": id, "value": f"{prefix}{id}"} for id in range(partitions)]


@pytest.mark.parametrize("style", STYLES)
def test_two_consumers_share_a_topic_and_one_takes_over_without_repeats(clients, style):
    topic, group, producer = clients.topic(partitions=4), unique("group"), clients.producer()
    stays, leaves = pair = [clients.consumer(group, STYLES[style]) for _ in range(2)]
    stays.subscribe([topic])
    await_shares([4], stays)
    leaves.subscribe([topic])
    await_shares([2, 2], *pair)

    send(producer, topic, *one_for_each(4, "a"))
    assert sorted(values(receive(stays, 2) + receive(leaves, 2))) == ["a0", "a1", "a2", "a3"]
    for consumer in pair:
        consumer.commit(asynchronous=False)
    assert clients.committed(group) == {0: 1, 1: 1, 2: 1, 3: 1}

    leaves.close()
    await_shares([4], stays)
    send(producer, topic, *one_for_each(4, "b"))
    assert sorted(values(receive(stays, 4))) == ["b0", "b1", "b2", "b3"]


def test_a_pattern_subscribes_to_the_topics_that_match(clients, protocol):
    prefix, producer = unique("orders"), clients.producer()
    for suffix in ("eu", "us", "internal"):
        send(producer, clients.topic(name=f"{prefix}-{suffix}"), {"value": suffix})
    consumer = clients.consumer(unique("group"), {"group.protocol": protocol})
    consumer.subscribe([f"^{prefix}-(eu|us)"])
    assert sorted(values(receive(consumer, 2))) == ["eu", "us"]
    assert sorted(each.topic for each in consumer.assignment()) == [f"{prefix}-eu", f"{prefix}-us"]


def test_a_static_member_returns_to_its_partitions(clients, protocol):
    topic, group = clients.topic(partitions=2), unique("group")
    revoked = []

    def join(instance: str, **callbacks) -> Consumer:
        style = STYLES["eager" if protocol == "classic" else "consumer"]
        consumer = clients.consumer(group, style | {"group.instance.id": instance})
        consumer.subscribe([topic], **callbacks)
        return consumer

    stays, restarts = join("a", on_revoke=lambda _, gone: revoked.extend(gone)), join("b")
    await_shares([1, 1], stays, restarts)
    owned = restarts.assignment()
    revoked.clear()

    restarts.close()
    restarted = join("b")
    await_shares([1, 1], stays, restarted)
    assert (restarted.assignment(), revoked) == (owned, [])
    members = result(clients.admin.describe_consumer_groups([group])).members
    assert sorted(member.group_instance_id for member in members) == ["a", "b"]
