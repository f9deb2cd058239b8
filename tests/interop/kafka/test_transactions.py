"""Exactly once with librdkafka, Kafka's copier and Kafka Streams, through kills and freezes."""

import json
import random
import signal
from collections import Counter

import pytest
from confluent_kafka import KafkaException, TopicPartition
from harness.clients import poll, receive, send, unique, values
from harness.jvm import java, tool
from harness.waiting import PATIENCE_SECONDS, await_equal, await_true


def test_librdkafka_commits_records_with_offsets_and_is_fenced(clients):
    source, target, group = clients.topic(), clients.topic(), unique("group")
    send(clients.producer(), source, {"value": "in"})
    consumer = clients.consumer(group)
    consumer.subscribe([source])
    receive(consumer, 1)
    producer = clients.producer({"transactional.id": group})
    producer.init_transactions(PATIENCE_SECONDS)
    # More aborted records in a row than one fetch holds.
    for value, count, end in [("x" * 300_000, 5, "abort"), ("a", 1, "commit"), ("b", 1, "abort")]:
        producer.begin_transaction()
        send(producer, target, *[{"value": value}] * count)
        offsets = [TopicPartition(source, 0, int(end == "commit"))]
        producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata())
        getattr(producer, f"{end}_transaction")(PATIENCE_SECONDS)
    assert consumer.committed([TopicPartition(source, 0)], PATIENCE_SECONDS)[0].offset == 1

    producer.begin_transaction()
    send(producer, target, {"value": "fenced"})
    clients.producer({"transactional.id": group}).init_transactions(PATIENCE_SECONDS)
    with pytest.raises(KafkaException) as refusal:
        producer.commit_transaction(PATIENCE_SECONDS)
    assert refusal.value.args[0].fatal()
    send(clients.producer(), target, {"value": "last"})
    assert values(clients.read(target, 2)) == ["a", "last"]


class Copiers:
    """One for each partition of the source. One that gives up is started again."""

    def __init__(self, cluster, clients, spawn, scratch):
        self.source, self.target, self.name = clients.topic(2), clients.topic(2), unique("copier")
        self.size, self.processes = 2, {}
        self._spawn = spawn
        # Unlike an admin client, it turns to another node. Pending offsets do not hold it up.
        self._watcher = clients.consumer(self.name, {"isolation.level": "read_uncommitted"})
        self._command = [
            *tool(scratch, "TransactionalMessageCopier"),
            *["--broker-list", cluster.bootstrap, "--consumer-group", self.name],
            *["--input-topic", self.source, "--output-topic", self.target],
            *["--transaction-timeout", 3000, "--enable-random-aborts"],
        ]

    def id(self, partition: int) -> str:
        return f"{self.name}-{partition}"

    def copied(self, unless: int = -1) -> list[int]:
        """Starts those that are not running, `unless` they have copied so many."""
        sources = [TopicPartition(self.source, partition) for partition in (0, 1)]
        found = self._watcher.committed(sources, PATIENCE_SECONDS)
        offsets = {it.partition: it.offset for it in found if it.offset >= 0}
        for partition in (0, 1):
            process = self.processes.get(partition)
            if not (process and process.is_running()) and offsets.get(partition) != unless:
                own = ["--input-partition", partition, "--transactional-id", self.id(partition)]
                command = [*self._command, *own, "--transaction-size", self.size]
                self.processes[partition] = self._spawn(f"copier-{partition}", *command)
        return [offsets.get(partition, 0) for partition in (0, 1)]

    def advance(self) -> None:
        before = self.copied()
        await_true("both to copy more", lambda: all(map(int.__lt__, before, self.copied())))


@pytest.mark.millrace_only
def test_the_copier_copies_each_record_once_through_kills_and_freezes(
    cluster, clients, spawn, tmp_path
):
    copiers, count = Copiers(cluster, clients, spawn, tmp_path), 60_000
    records = [{"value": str(n), "partition": n % 2} for n in range(count)]
    send(clients.producer(), copiers.source, *records)

    def transaction() -> dict:
        return json.loads(cluster.cli("transaction", "describe", copiers.id(0), "--json"))

    def leader() -> int:
        described = json.loads(cluster.cli("topic", "describe", copiers.target, "--json"))
        return described["partitions"][0]["leader"]

    def coordinator() -> int:
        return transaction()["coordinator"]

    def is_caught() -> bool:
        copiers.processes[0].send(signal.SIGSTOP)
        if not (is_open := transaction()["state"] == "open"):
            copiers.processes[0].send(signal.SIGCONT)
        return is_open

    copiers.advance()
    await_true("a copier to be frozen in a transaction", is_caught)
    await_true("that to end", lambda: transaction()["started_ms"] is None)
    copiers.processes[0].send(signal.SIGCONT)
    copiers.advance()
    await_true("a copier to be frozen in a transaction", is_caught)
    copiers.processes[0].kill()
    copiers.advance()
    for role in (leader, coordinator):
        cluster.kill(role())
        copiers.advance()
        cluster.heal()
        frozen = cluster.processes[node := role()]
        frozen.send(signal.SIGSTOP)
        try:
            await_true("another to take over", lambda r=role, n=node: r() not in (n, None))
        finally:
            frozen.send(signal.SIGCONT)
        cluster.await_health()
        copiers.advance()

    copiers.size = 5000
    for process in copiers.processes.values():
        process.kill()
    await_equal("all to be copied", [count // 2] * 2, lambda: copiers.copied(unless=count // 2))
    await_equal("the markers", "[]", lambda: cluster.cli("transaction", "list", "--json").strip())
    copies = cluster.cli("consume", copiers.target, "--until-end").split()
    assert sorted(map(int, copies)) == list(range(count))
    assert (
        len(cluster.cli("consume", copiers.target, "--until-end", "--uncommitted").split()) > count
    )


def test_streams_counts_exactly_across_a_killed_instance_and_a_killed_node(
    cluster, clients, spawn, tmp_path
):
    lines, counts, name = clients.topic(2), clients.topic(2), unique("counter")
    instances = [
        spawn(
            f"streams-{number}",
            *java(tmp_path, "millrace.interop.WordCount"),
            *[lines, counts, f"bootstrap.servers={cluster.bootstrap}", f"application.id={name}"],
            *[f"state.dir={tmp_path}/state-{number}", "transaction.timeout.ms=6000"],
            *["session.timeout.ms=6000", "heartbeat.interval.ms=500"],
        )
        for number in range(2)
    ]
    producer, reader = clients.producer(), clients.consumer(unique("reader"))
    reader.assign([TopicPartition(counts, id, 0) for id in range(2)])
    words, written, counted = [f"word{n}" for n in range(20)], Counter(), Counter()
    rng = random.Random(1)

    def read() -> Counter:
        instances[1].assert_running()
        for message in poll(reader):
            counted[word := message.key().decode()] += 1
            assert int(message.value()) == counted[word]
        return counted

    def keep_writing(what: str, until) -> None:
        def step() -> bool:
            for partition in (0, 1):
                line = rng.choices(words, k=5)
                written.update(line)
                producer.produce(lines, " ".join(line), partition=partition)
            read()
            return until()

        await_true(what, step)

    def advance() -> None:
        due = written + Counter(words)
        keep_writing("every count to get on", lambda: counted >= due)

    def are_both_busy() -> bool:
        group = clients.admin.describe_consumer_groups([name])[name].result(PATIENCE_SECONDS)
        return [bool(it.assignment.topic_partitions) for it in group.members] == [True, True]

    advance()
    keep_writing("both instances to have tasks", are_both_busy)
    advance()
    instances[0].kill()
    advance()
    cluster.kill(1)
    advance()
    assert producer.flush(PATIENCE_SECONDS) == 0
    await_equal("the last counts", written, read)
    internal = [
        it for it in clients.admin.list_topics(timeout=PATIENCE_SECONDS).topics if name in it
    ]
    assert sorted(it.rsplit("-", 1)[1] for it in internal) == ["changelog", "repartition"]
