"""Clients that reach the nodes only through port forwarders."""

import contextlib

import pytest
from confluent_kafka import TopicPartition
from harness.clients import Clients, receive, send, unique, values

pytestmark = [pytest.mark.millrace_only, pytest.mark.layout("nat")]


@pytest.fixture
def outside(cluster):
    with contextlib.closing(Clients(cluster.forwarders[1].address, cluster.login)) as clients:
        yield clients


def addresses(clients: Clients) -> dict[int, str]:
    nodes = clients.admin.list_topics(timeout=30).brokers
    return {id: f"{node.host}:{node.port}" for id, node in nodes.items()}


def test_each_side_is_told_the_addresses_that_it_can_reach(cluster, clients, outside):
    assert addresses(clients) == {node: cluster.address(node) for node in cluster.nodes}
    assert addresses(outside) == {node: each.address for node, each in cluster.forwarders.items()}


def test_records_and_commits_pass_through_the_forwarders(cluster, outside, protocol):
    topic, group, note = outside.topic(partitions=3), unique("group"), unique("note")
    texts = [unique(f"record-{id}") for id in range(3)]
    send(outside.producer(), topic, *[{"partition": id, "value": texts[id]} for id in range(3)])
    consumer = outside.consumer(group, {"group.protocol": protocol})
    consumer.subscribe([topic])
    assert sorted(values(receive(consumer, 3))) == texts
    consumer.commit(offsets=[TopicPartition(topic, 0, 1, note)], asynchronous=False)

    requests = b"".join(each.requests for each in cluster.forwarders.values())
    responses = b"".join(each.responses for each in cluster.forwarders.values())
    assert [text for text in [*texts, note] if text.encode() not in requests] == []
    assert [text for text in texts if text.encode() not in responses] == []
