"""What the tests may do to a cluster, whichever broker it runs."""

import tempfile
from abc import ABC, abstractmethod
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from harness.ports import KAFKA, Ports
from harness.process import Process
from harness.waiting import await_equal


class Cluster(ABC):
    # What confluent-kafka needs to be let in.
    login: dict[str, str] = {}

    def __init__(self, node_count: int, settings: dict[str, object]):
        self.nodes = range(1, node_count + 1)
        self.settings = settings
        self.processes: dict[int, Process] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="millrace-interop-")
        self.folder = Path(self._folder.name)
        self.ports = Ports()

    @abstractmethod
    def command(self, node: int) -> list[object]: ...

    def address(self, node: int, listener: int = KAFKA) -> str:
        return self.ports.address(node, listener)

    @property
    def bootstrap(self) -> str:
        return ",".join(self.address(node) for node in self.nodes)

    def open(self) -> None:
        self.heal()

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()
        self._folder.cleanup()
        self.ports.release()

    def kill(self, node: int) -> None:
        self.processes.pop(node).kill()

    def stop(self, node: int) -> None:
        self.processes[node].stop()
        self.kill(node)

    def heal(self) -> None:
        """Starts every node that a test has taken down, and waits until all are in sync."""
        absent = [node for node in self.nodes if node not in self.processes]
        for node in absent:
            self.processes[node] = Process(self.folder / f"node-{node}", *self.command(node))
        if absent:
            self.await_health()

    def assert_running(self) -> None:
        for process in self.processes.values():
            process.assert_running()

    def await_health(self) -> None:
        await_equal("a healthy cluster", [], self.problems)

    def problems(self) -> list[str]:
        self.assert_running()
        return [problem for node in self.nodes for problem in self._problems_seen_by(node)]

    def _problems_seen_by(self, node: int) -> list[str]:
        admin = AdminClient({"bootstrap.servers": self.address(node), "log_level": 0} | self.login)
        try:
            metadata = admin.list_topics(timeout=1)
        except KafkaException as error:
            return [f"node {node}: {error}"]
        missing = [f"node {id} is not listed" for id in self.nodes if id not in metadata.brokers]
        return missing + [
            f"{name}-{id} has leader {partition.leader} and {partition.isrs} in sync"
            for name, topic in metadata.topics.items()
            for id, partition in topic.partitions.items()
            if partition.leader < 0 or len(partition.isrs) < len(partition.replicas)
        ]
