"""A Kafka and a Millrace cluster of the same shape. Run this module to keep Kafka running."""

import contextlib
import signal
import sys
from pathlib import Path

from harness.cluster import Cluster
from harness.kafka import Kafka
from harness.millrace import Millrace

from differential.pair import KAFKA, MILLRACE
from differential.side import Side, succeeds
from differential.wire import Message

# In the order in which they run. A locked cluster has SCRAM logins and ACLs, and no TLS.
NODES = {"open": 3, "locked": 1}
PASSWORD = "correct-horse"
ADMIN, USER = ("admin", PASSWORD), ("alice", PASSWORD)

# What both are told, so that scenarios need not wait and meet the same bounds.
SHARED_SETTINGS: dict[str, object] = {
    "group.initial.rebalance.delay.ms": 0,
    "group.max.session.timeout.ms": 1_800_000,
    "group.min.session.timeout.ms": 1000,
}
MILLRACE_SETTINGS = SHARED_SETTINGS | {"compaction.interval.ms": 200, "leader.return.ms": 3_600_000}


class DefaultKafka(Kafka):
    """Kafka with its defaults, other than how often it tidies up and how much room it takes."""

    presets = {
        "auto.leader.rebalance.enable": "false",
        "broker.session.timeout.ms": 60_000,
        "log.cleaner.backoff.ms": 200,
        "log.cleaner.dedupe.buffer.size": 2 << 20,
        "log.initial.task.delay.ms": 0,
        "log.retention.check.interval.ms": 500,
        "offsets.topic.num.partitions": 3,
        "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
        "transaction.state.log.num.partitions": 3,
    }


class LockedKafka(DefaultKafka):
    format_flags = [
        f"--add-scram=SCRAM-SHA-{bits}=[name={user},password={PASSWORD}]"
        for bits in (256, 512)
        for user, _ in (ADMIN, USER)
    ]

    def __init__(self) -> None:
        super().__init__(1, {})
        module = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        listeners = {"CLIENT": 0, "CONTROLLER": 1, "BROKER": 2}
        self.settings = SHARED_SETTINGS | {
            "listeners": ",".join(
                f"{name}://{self.address(1, n)}" for name, n in listeners.items()
            ),
            "listener.security.protocol.map": (
                "CLIENT:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT,BROKER:PLAINTEXT"
            ),
            "inter.broker.listener.name": "BROKER",
            "sasl.enabled.mechanisms": "SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.client.scram-sha-256.sasl.jaas.config": module,
            "listener.name.client.scram-sha-512.sasl.jaas.config": module,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:admin;User:ANONYMOUS",
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
        }
        self.login = _login_settings()


class LockedMillrace(Millrace):
    def __init__(self, binary: Path):
        super().__init__(binary, 1, {})
        self._password = self.folder / "password"
        self._password.write_text(PASSWORD)
        own = {"auth.admin.password.file": self._password}
        self.settings = MILLRACE_SETTINGS | own
        self.login = _login_settings()

    def open(self) -> None:
        super().open()
        self.cli("user", "create", USER[0], stdin=f"{PASSWORD}\n")

    def cli(self, *arguments: object, stdin: str = "") -> str:
        login = ["--user", ADMIN[0], "--password-file", self._password]
        return super().cli(*arguments, *login, stdin=stdin)


def _login_settings() -> dict[str, str]:
    return {
        "security.protocol": "SASL_PLAINTEXT",
        "sasl.mechanism": "SCRAM-SHA-256",
        "sasl.username": ADMIN[0],
        "sasl.password": PASSWORD,
    }


def _kafka(layout: str) -> Cluster:
    return LockedKafka() if layout == "locked" else DefaultKafka(NODES[layout], SHARED_SETTINGS)


def _millrace(layout: str, binary: Path) -> Millrace:
    if layout == "locked":
        return LockedMillrace(binary)
    return Millrace(binary, NODES[layout], MILLRACE_SETTINGS)


class Brokers:
    def __init__(self, layout: str, binary: Path, kept: Path | None):
        """`kept` is a folder in which `keep` has noted the address of a running Kafka."""
        with contextlib.ExitStack() as started:
            if kept:
                kafka_address = (kept / layout).read_text()
            else:
                kafka = started.enter_context(contextlib.closing(_kafka(layout)))
                kafka.open()
                kafka_address = kafka.address(1)
            self.millrace = started.enter_context(contextlib.closing(_millrace(layout, binary)))
            self.millrace.open()
            login = ADMIN if layout == "locked" else None
            self.sides = {
                KAFKA: Side(kafka_address, login),
                MILLRACE: Side(self.millrace.address(1), login),
            }
            listed = self.sides[MILLRACE].ask(1, "ApiVersions", 0).ApiKeys
            self.listed = {it.ApiKey: range(it.MinVersion, it.MaxVersion + 1) for it in listed}
            self.close = started.pop_all().close

    def elect(self, topic: str, index: int) -> None:
        """Kafka is asked to prefer another replica. Millrace's leader is stopped and started."""
        self._elect_in_kafka(topic, index)
        millrace = self.sides[MILLRACE]
        leader = millrace.describe(topic, succeeds).Partitions[index].LeaderId
        self.millrace.stop(leader)
        _await_other_leader(millrace, topic, index, leader)
        self.millrace.heal()

    def elect_coordinator(self, key: str, is_transactional: bool) -> None:
        """Gives a group or a transactional id another coordinator, in the same ways."""
        topic = "__transaction_state" if is_transactional else "__consumer_offsets"
        count = len(self.sides[KAFKA].describe(topic, succeeds).Partitions)
        self._elect_in_kafka(topic, abs(_java_hash(key)) % count)
        self.millrace.stop(self.sides[MILLRACE].coordinator(key, is_transactional))
        self.millrace.heal()

    def _elect_in_kafka(self, topic: str, index: int) -> None:
        kafka = self.sides[KAFKA]
        before = kafka.describe(topic, succeeds).Partitions[index]
        replicas = sorted(before.ReplicaNodes, key=lambda node: node == before.LeaderId)
        moves = [{"Name": topic, "Partitions": [{"PartitionIndex": index, "Replicas": replicas}]}]
        kafka.ask(1, "AlterPartitionReassignments", 0, succeeds, Topics=moves)
        kafka.ask(1, "ElectLeaders", 2, TopicPartitions=[{"Topic": topic, "Partitions": [index]}])
        _await_other_leader(kafka, topic, index, before.LeaderId)


def _java_hash(text: str) -> int:
    value = 0
    for character in text:
        value = (31 * value + ord(character)) % 2**32
    return int.from_bytes(value.to_bytes(4), signed=True)


def _await_other_leader(side: Side, topic: str, index: int, old: int) -> None:
    def has_moved(found: Message) -> bool:
        leaders = {it.PartitionIndex: it.LeaderId for it in found.Partitions}
        return leaders[index] not in (old, -1)

    for node in side.addresses.keys() - {old}:
        side.describe(topic, has_moved, node)


def keep(folder: Path) -> None:
    """Runs a Kafka of each layout until it is interrupted."""
    for request in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(request, signal.default_int_handler)
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as started:
        for layout in NODES:
            kafka = started.enter_context(contextlib.closing(_kafka(layout)))
            kafka.open()
            (folder / layout).write_text(kafka.address(1))
            started.callback((folder / layout).unlink)
        print(f"Kafka is running; give other runs --kafka {folder}", flush=True)
        signal.pause()


if __name__ == "__main__":
    keep(Path(sys.argv[1]))
