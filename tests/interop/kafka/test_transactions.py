"""Exactly once with librdkafka, Kafka's copier and Kafka Streams, through kills and freezes."""

import json
import random
import shutil
import signal
from collections import Counter

import pytest
from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource
from harness.clients import poll, receive, result, send, unique, values
from harness.jvm import java, tool
from harness.process import output_of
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


def test_kafka_transactions_aborts_one_that_holds_readers_up(cluster, clients, tmp_path):
    topic = clients.topic()
    settings = {"transactional.id": unique("stuck"), "transaction.timeout.ms": 900_000}
    producer = clients.producer(settings)
    producer.init_transactions(PATIENCE_SECONDS)
    producer.begin_transaction()
    send(producer, topic, {"value": "stuck"})
    send(clients.producer(), topic, {"value": "behind"})
    command = [*tool(tmp_path, "TransactionsCommand"), "--bootstrap-server", cluster.bootstrap]
    output_of(*command, "abort", "--topic", topic, "--partition", 0, "--start-offset", 0)
    assert values(clients.read(topic, 1)) == ["behind"]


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


class Counting:
    """Feeds WordCount, and checks that each word's counts come as 1, 2, 3 and so on."""

    WORDS = [f"word{n}" for n in range(20)]

    def __init__(self, cluster, clients, spawn, scratch):
        self.name, self.written, self._counted = unique("counter"), Counter(), Counter()
        self._lines, counts = clients.topic(2), clients.topic(2)
        self._clients, self._spawn, self._scratch = clients, spawn, scratch
        self._producer, self._reader = clients.producer(), clients.consumer(unique("reader"))
        self._reader.assign([TopicPartition(counts, id, 0) for id in range(2)])
        self._rng, self._latest = random.Random(1), None
        self._command = [
            *java(scratch, "millrace.interop.WordCount"),
            *[self._lines, counts, f"bootstrap.servers={cluster.bootstrap}"],
            *[f"application.id={self.name}", "transaction.timeout.ms=6000"],
            *["session.timeout.ms=6000", "heartbeat.interval.ms=500"],
        ]

    def start(self, number: int):
        state = f"state.dir={self._scratch}/state-{number}"
        self._latest = self._spawn(f"streams-{number}", *self._command, state)
        return self._latest

    def internal_topics(self) -> dict[str, str]:
        """By the last word of their names."""
        topics = self._clients.admin.list_topics(timeout=PATIENCE_SECONDS).topics
        return {it.rsplit("-", 1)[1]: it for it in topics if self.name in it}

    def keep_writing(self, what: str, until) -> None:
        def step() -> bool:
            for partition in (0, 1):
                line = self._rng.choices(self.WORDS, k=5)
                self.written.update(line)
                self._producer.produce(self._lines, " ".join(line), partition=partition)
            self._read()
            return until()

        await_true(what, step)

    def advance(self, times: int = 1) -> None:
        due = self.written + Counter(self.WORDS * times)
        self.keep_writing("every count to get on", lambda: self._counted >= due)

    def finish(self) -> None:
        assert self._producer.flush(PATIENCE_SECONDS) == 0
        await_equal("the last counts", self.written, self._read)

    def _read(self) -> Counter:
        self._latest.assert_running()
        for message in poll(self._reader):
            self._counted[word := message.key().decode()] += 1
            assert int(message.value()) == self._counted[word]
        return self._counted


def test_streams_counts_exactly_across_a_killed_instance_and_a_killed_node(
    cluster, clients, spawn, tmp_path
):
    counting = Counting(cluster, clients, spawn, tmp_path)
    first, _second = counting.start(0), counting.start(1)

    def are_both_busy() -> bool:
        group = result(clients.admin.describe_consumer_groups([counting.name]))
        return [bool(it.assignment.topic_partitions) for it in group.members] == [True, True]

    counting.advance()
    counting.keep_writing("both instances to have tasks", are_both_busy)
    counting.advance()
    first.kill()
    counting.advance()
    cluster.kill(1)
    counting.advance()
    counting.finish()
    assert sorted(counting.internal_topics()) == ["changelog", "repartition"]


@pytest.mark.millrace_only
def test_streams_restores_a_lost_store_also_from_a_compacted_changelog(
    cluster, clients, spawn, tmp_path
):
    counting = Counting(cluster, clients, spawn, tmp_path)
    instances = [counting.start(0)]

    def lose_state() -> int:
        """Returns how many records the next instance has restored."""
        instances[-1].kill()
        shutil.rmtree(tmp_path / f"state-{len(instances) - 1}")
        instances.append(counting.start(len(instances)))
        counting.advance()
        return sum(it["count"] for it in instances[-1].events("restored"))

    # The first instance dies at work, and so mostly in a transaction.
    counting.advance(times=10)
    assert lose_state() >= 10 * len(Counting.WORDS)

    changelog = counting.internal_topics()["changelog"]
    prompt = ConfigEntry("max.compaction.lag.ms", "1", incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", changelog, incremental_configs=[prompt])
    result(clients.admin.incremental_alter_configs([resource]))
    counting.finish()
    await_equal(
        "one record of each word to be left",
        len(Counting.WORDS),
        lambda: len(cluster.cli("consume", changelog, "--until-end", "--json").splitlines()),
    )
    assert lose_state() == len(Counting.WORDS)
    counting.finish()
