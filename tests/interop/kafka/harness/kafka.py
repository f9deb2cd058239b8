"""Real Kafka brokers, each also a KRaft controller."""

from pathlib import Path

from harness.cluster import Cluster
from harness.jvm import java, write_properties
from harness.process import Process

CLUSTER_ID = "bWlsbHJhY2UtaW50ZXJvcA"

# As Millrace behaves without being asked.
LIKE_MILLRACE = {
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "group.consumer.min.session.timeout.ms": 1000,
}

SMALL_AND_PROMPT = {
    "auto.leader.rebalance.enable": "false",
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4000,
    "group.consumer.heartbeat.interval.ms": 500,
    "group.consumer.min.heartbeat.interval.ms": 500,
    "log.cleaner.dedupe.buffer.size": 2 << 20,
    "log.index.size.max.bytes": 1 << 16,
    "offsets.topic.num.partitions": 3,
}


class Kafka(Cluster):
    presets: dict[str, object] = LIKE_MILLRACE | SMALL_AND_PROMPT
    format_flags: list[str] = []

    def open(self) -> None:
        for node in self.nodes:
            self.processes[node] = Process(
                self.folder / f"format-{node}",
                *java(self.folder, "kafka.tools.StorageTool"),
                *["format", "--cluster-id", CLUSTER_ID, "--config", self._configure(node)],
                *self.format_flags,
            )
        for node, formatting in list(self.processes.items()):
            assert formatting.wait() == 0, formatting.tail()
            self.kill(node)
        super().open()

    def command(self, node: int) -> list[object]:
        return [*java(self.folder, "kafka.Kafka"), self._configure(node)]

    def _configure(self, node: int) -> Path:
        count = len(self.nodes)
        identity = {
            "node.id": node,
            "process.roles": "broker,controller",
            "listeners": f"PLAINTEXT://{self.address(node)},CONTROLLER://{self.address(node, 1)}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(f"{n}@{self.address(n, 1)}" for n in self.nodes),
            "log.dirs": self.folder / f"node-{node}",
            "default.replication.factor": count,
            "offsets.topic.replication.factor": count,
            "min.insync.replicas": count // 2 + 1,
        }
        settings = identity | self.presets | self.settings
        return write_properties(self.folder / f"node-{node}.properties", settings)
