"""Kafka's command-line tools, against `millrace dev`."""

import re

import pytest
from harness.clients import send, unique
from harness.jvm import tool
from harness.process import output_of
from harness.waiting import await_equal

pytestmark = pytest.mark.layout("dev")

TOPICS = "TopicCommand"
CONFIGS = "ConfigCommand"
CONSOLE_CONSUMER = "consumer.ConsoleConsumer"
GROUPS = "consumer.group.ConsumerGroupCommand"


@pytest.fixture
def run(cluster, tmp_path):
    def run(name: str, arguments: str, stdin: str = "") -> str:
        command = [*tool(tmp_path, name), "--bootstrap-server", cluster.address(1)]
        return output_of(*command, *arguments.split(), stdin=stdin)

    return run


def table(output: str) -> list[dict[str, str]]:
    heading, *rows = [line.split() for line in output.splitlines() if line.strip()]
    return [dict(zip(heading, row, strict=False)) for row in rows]


def test_kafka_topics_creates_describes_grows_lists_and_deletes(run, clients):
    assert "Created topic email.send." in run(TOPICS, "--create --topic email.send --partitions 3")
    clients.await_partitions("email.send", 3)

    described = run(TOPICS, "--describe --topic email.send")
    assert re.search(r"PartitionCount: 3\s+ReplicationFactor: 3", described)
    rows = re.findall(r"Partition: (\d)\s+Leader: (\d)\s+Replicas: (\S+)\s+Isr: (\S+)", described)
    assert [row[0] for row in rows] == ["0", "1", "2"]
    assert sorted(row[1] for row in rows) == ["1", "2", "3"]
    assert all(sorted(row[2].split(",")) == ["1", "2", "3"] for row in rows)

    run(TOPICS, "--alter --topic email.send --partitions 5")
    clients.await_partitions("email.send", 5)
    assert "PartitionCount: 5" in run(TOPICS, "--describe --topic email.send")
    assert "email.send" in run(TOPICS, "--list").split()

    run(TOPICS, "--delete --topic email.send")
    await_equal("the topic to go", 0, lambda: clients.partition_count("email.send"))
    assert "email.send" not in run(TOPICS, "--list").split()


def test_the_console_consumer_prints_what_the_console_producer_sent(run, clients):
    topic = clients.topic(partitions=3)
    keyed = "--property parse.key=true --property key.separator=:"
    run("ConsoleProducer", f"--topic {topic} {keyed}", stdin="a:hello\nb:こんにちは\nd:bonjour\n")
    stored = clients.read(topic, 3, partitions=3)
    assert sorted(m.value().decode() for m in stored) == ["bonjour", "hello", "こんにちは"]

    printed = run(
        CONSOLE_CONSUMER,
        f"--topic {topic} --from-beginning --property print.partition=true --max-messages 3",
    )
    assert sorted(line for line in printed.splitlines() if line.startswith("Partition:")) == sorted(
        f"Partition:{m.partition()}\t{m.value().decode()}" for m in stored
    )


def test_kafka_consumer_groups_shows_lag_and_resets_offsets(run, clients, protocol):
    topic, group = clients.topic(), unique("group")
    send(clients.producer(), topic, *[{"value": str(n)} for n in range(5)])
    consume = f"--topic {topic} --group {group} --command-property group.protocol={protocol}"
    assert run(CONSOLE_CONSUMER, f"{consume} --from-beginning --max-messages 3") == "0\n1\n2\n"

    described = run(GROUPS, f"--describe --group {group}")
    (row,) = table(described[described.index("GROUP") :])
    assert [row["CURRENT-OFFSET"], row["LOG-END-OFFSET"], row["LAG"]] == ["3", "5", "2"]

    run(GROUPS, f"--reset-offsets --group {group} --topic {topic} --to-offset 1 --execute")
    assert run(CONSOLE_CONSUMER, f"{consume} --max-messages 2") == "1\n2\n"


def test_kafka_consumer_groups_shows_a_live_member(
    run, clients, spawn, tmp_path, cluster, protocol
):
    topic, group = clients.topic(partitions=2), unique("group")
    send(clients.producer(), topic, {"value": "first"})
    consumer = spawn(
        "consumer",
        *tool(tmp_path, CONSOLE_CONSUMER),
        *["--bootstrap-server", cluster.bootstrap, "--topic", topic, "--group", group],
        *["--from-beginning", "--command-property", f"group.protocol={protocol}"],
    )
    await_equal("the record", ["first"], consumer.lines)

    (member,) = table(run(GROUPS, f"--describe --group {group} --members"))
    assert [member["CLIENT-ID"], member["#PARTITIONS"]] == ["console-consumer", "2"]
    listed = table(run(GROUPS, "--list --state --type"))
    assert {"GROUP": group, "TYPE": protocol.title(), "STATE": "Stable"} in listed


def test_kafka_configs_adds_describes_and_deletes_a_setting(run, clients):
    entity = f"--entity-type topics --entity-name {clients.topic()}"

    def shows_setting() -> bool:
        return "retention.ms=3600000" in run(CONFIGS, f"{entity} --describe")

    assert "Completed" in run(CONFIGS, f"{entity} --alter --add-config retention.ms=3600000")
    await_equal("the setting to show", True, shows_setting)
    assert "Completed" in run(CONFIGS, f"{entity} --alter --delete-config retention.ms")
    await_equal("the setting to go", False, shows_setting)


def test_the_perf_tools_move_every_record(run, clients):
    topic = clients.topic(partitions=3)
    produced = run(
        "ProducerPerformance",
        f"--topic {topic} --num-records 20000 --record-size 100 --throughput -1",
    )
    assert produced.splitlines()[-1].startswith("20000 records sent")

    consumed = run("ConsumerPerformance", f"--topic {topic} --num-records 20000 --timeout 60000")
    heading, figures = [line.split(", ") for line in consumed.splitlines()[-2:]]
    assert figures[heading.index("data.consumed.in.nMsg")] == "20000"
