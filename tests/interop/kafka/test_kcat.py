"""kcat, whose older librdkafka speaks older versions of each API."""

import json
import time

import pytest
from harness.clients import send, unique
from harness.process import output_of
from harness.waiting import await_equal


@pytest.fixture
def kcat(cluster):
    def kcat(*arguments: object, stdin: str = "") -> str:
        return output_of("kcat", "-b", cluster.bootstrap, *arguments, stdin=stdin)

    return kcat


def test_metadata_lists_the_nodes_and_the_replicas(kcat, clients, cluster):
    topic = clients.topic(partitions=3)
    listing = json.loads(kcat("-L", "-J", "-t", topic))
    nodes = {node["id"]: node["name"] for node in listing["brokers"]}
    assert nodes == {node: cluster.address(node) for node in cluster.nodes}
    partitions = listing["topics"][0]["partitions"]
    assert sorted(partition["leader"] for partition in partitions) == [1, 2, 3]
    assert [len(partition["replicas"]) for partition in partitions] == [3, 3, 3]


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_keys_headers_and_tombstones_come_back_as_sent(kcat, clients, codec):
    topic, long = clients.topic(), "é" * 500
    flags = ["-K:", "-Z", "-H", "trace=abc", "-z", codec, "-X", "enable.idempotence=true"]
    kcat("-P", "-t", topic, *flags, stdin=f"a:{long}\ngone:\n")
    printed = kcat("-C", "-t", topic, "-c", 2, "-X", "check.crcs=true", "-f", r"%o %k %S %h %s\n")
    assert printed == f"0 a 1000 trace=abc {long}\n1 gone -1 trace=abc \n"


@pytest.mark.millrace_only
def test_millrace_produce_reads_what_kcat_writes_as_json(kcat, clients, cluster):
    source, copy = clients.topic(), clients.topic()
    kcat("-P", "-t", source, "-K:", "-Z", "-H", "a=1", "-H", "a=2", stdin='k:{"é": 1}\ngone:\n')
    cluster.cli("produce", copy, "--format", "jsonl", stdin=kcat("-C", "-t", source, "-e", "-J"))
    whole = ["-C", "-e", "-f", r"%T %k %S %h %s\n"]
    copied = kcat("-t", copy, *whole)
    assert copied == kcat("-t", source, *whole)
    assert len(copied.splitlines()) == 2


def test_compression_is_not_turned_off(kcat, clients):
    topic = clients.topic(config={"max.message.bytes": "2000"})
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        # Each record fits the topic's limit only once it is compressed.
        kcat("-P", "-t", topic, "-z", codec, stdin="x" * 10_000 + "\n")
    assert kcat("-C", "-t", topic, "-e", "-f", r"%S\n").split() == ["10000"] * 4


def test_producing_creates_a_missing_topic(kcat, clients):
    topic = unique("new")
    kcat("-P", "-t", topic, stdin="first\n")
    clients.await_partitions(topic, 1)
    assert kcat("-C", "-t", topic, "-e") == "first\n"


def test_offsets_are_found_by_time_and_from_the_end(kcat, clients):
    topic, now = clients.topic(), int(time.time() * 1000)
    records = [{"value": str(n), "timestamp": now - 1000 + n * 100} for n in range(5)]
    send(clients.producer({"linger.ms": 1000}), topic, *records)
    assert kcat("-Q", "-t", f"{topic}:0:{now - 850}") == f"{topic} [0] offset 2\n"
    assert kcat("-C", "-t", topic, "-o", -2, "-e") == "3\n4\n"


def test_a_group_resumes_where_it_stopped(kcat, clients):
    topic, group = clients.topic(), unique("group")
    consume = ["-G", group, "-X", "auto.offset.reset=earliest", "-e", topic]
    kcat("-P", "-t", topic, stdin="a\nb\n")
    assert kcat(*consume) == "a\nb\n"
    kcat("-P", "-t", topic, stdin="c\n")
    assert kcat(*consume) == "c\n"
    assert clients.committed(group) == {0: 3}


def test_kcat_shares_a_group_with_a_current_client(clients, cluster, spawn):
    topic, group = clients.topic(partitions=2), unique("group")
    older = spawn(
        "kcat",
        *["kcat", "-b", cluster.bootstrap, "-G", group, "-u", "-X", "auto.offset.reset=earliest"],
        *["-X", "heartbeat.interval.ms=300", topic],
    )
    older.await_output("assigned:")
    current = clients.consumer(group)
    current.subscribe([topic])
    await_equal("a share", (None, 1), lambda: (current.poll(0.05), len(current.assignment())))

    other = 1 - current.assignment()[0].partition
    send(clients.producer(), topic, *[{"partition": id, "value": str(id)} for id in range(2)])
    await_equal("kcat's record", [str(other)], older.lines)
    assert current.poll(60).value().decode() == str(1 - other)
