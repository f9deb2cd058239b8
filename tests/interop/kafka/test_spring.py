"""Two instances of the Spring Boot application in spring/src."""

import re
from collections import Counter

import pytest
from harness.clients import result
from harness.jvm import java
from harness.process import Process
from harness.waiting import await_equal, await_true

TOPIC, GROUP = "email.send", "email-send-group"


def assignment(mailer: Process) -> list[str]:
    """As Spring logs it. Under the default assignor, each change gives or takes everything."""
    mailer.assert_running()
    changes = re.findall(rf"{GROUP}: partitions (\w+): \[(.*)\]", "\n".join(mailer.lines()))
    return sorted(changes[-1][1].split(", ")) if changes and changes[-1][0] == "assigned" else []


def received(*mailers: Process) -> list[tuple[int, str]]:
    lines = [line.split() for mailer in mailers for line in mailer.lines()]
    return [(int(words[1]), words[2]) for words in lines if words[:1] == ["received"]]


def texts(*mailers: Process) -> list[str]:
    return sorted(text for _, text in received(*mailers))


def emails(start: int, end: int) -> list[str]:
    return [f"email-{number:03}" for number in range(start, end)]


@pytest.fixture
def mailers(cluster, clients, spawn, tmp_path):
    """The instance with partitions 0 and 1, and the one with partition 2."""
    clients.topic(partitions=3, name=TOPIC)
    bootstrap = f"bootstrap={cluster.bootstrap}"
    command = java(tmp_path, "millrace.mailer.Mailer", bootstrap, project="spring")
    pair = [spawn(name, *command) for name in ("mailer-a", "mailer-b")]
    await_equal(
        "the instances to share the topic",
        [["email.send-0", "email.send-1"], ["email.send-2"]],
        lambda: sorted(map(assignment, pair)),
    )
    yield sorted(pair, key=assignment)
    for mailer in pair:
        mailer.stop()
    await_equal(
        "the group to empty",
        [],
        lambda: result(clients.admin.describe_consumer_groups([GROUP])).members,
    )
    result(clients.admin.delete_consumer_groups([GROUP]))
    clients.delete_topic(TOPIC)


def await_commits(clients, count: int) -> None:
    await_equal("the commits", count, lambda: sum(clients.committed(GROUP).values()))


def test_two_listeners_receive_everything_once_and_sigterm_repeats_nothing(mailers, clients):
    stays, leaves = mailers
    stays.tell(*emails(0, 6))
    await_commits(clients, 6)
    assert texts(*mailers) == emails(0, 6)
    assert Counter(partition for partition, _ in received(stays)) == {0: 2, 1: 2}
    assert Counter(partition for partition, _ in received(leaves)) == {2: 2}

    stays.tell(*emails(6, 300))
    await_true("records to flow", lambda: len(received(leaves)) > 2)
    leaves.stop()
    stays.tell(*emails(300, 330))
    await_commits(clients, 330)
    assert assignment(stays) == ["email.send-0", "email.send-1", "email.send-2"]
    assert texts(*mailers) == emails(0, 330)


def test_kill_9_repeats_only_what_was_not_committed(mailers, clients):
    stays, dies = mailers
    stays.tell(*emails(0, 6))
    await_commits(clients, 6)
    dies.tell("hang")
    dies.await_output("will hang")
    stays.tell(*emails(6, 9))
    await_equal("the record that jams the listener", 3, lambda: len(received(dies)))
    _, uncommitted = received(dies)[-1]

    dies.kill()
    await_commits(clients, 9)
    assert texts(*mailers) == sorted([*emails(0, 9), uncommitted])
