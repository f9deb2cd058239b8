"""Millrace nodes, started in each of the ways that the tests need."""

import json
import signal
from pathlib import Path

from harness.cluster import Cluster
from harness.forwarder import Forwarder
from harness.ports import FORWARDED, GRPC, HTTP, KAFKA, OUTSIDE, PEER
from harness.process import Process, output_of

# No cluster has both.
INSIDE = OUTSIDE
# So that a test's first consumer does not wait for seconds.
PRESETS: dict[str, object] = {"group.initial.rebalance.delay.ms": 500}


class Millrace(Cluster):
    def __init__(self, binary: Path, node_count: int, settings: dict[str, object]):
        super().__init__(node_count, settings)
        self.binary = binary

    def command(self, node: int) -> list[object]:
        peers = ",".join(f"{id}={self.address(id, PEER)}" for id in self.nodes)
        return [
            *[self.binary, "serve", "--node-id", node, "--data-dir", self.folder / f"node-{node}"],
            *["--listen", self.address(node, GRPC), "--peer-listen", self.address(node, PEER)],
            *["--peers", peers, "--http-listen", self.address(node, HTTP), *self.kafka_flags(node)],
            *[f"--set={key}={value}" for key, value in (PRESETS | self.settings).items()],
        ]

    def kafka_flags(self, node: int) -> list[str]:
        return ["--kafka-listen", self.address(node, KAFKA)]

    def cli(self, *arguments: object, stdin: str = "") -> str:
        servers = ",".join(self.address(node, GRPC) for node in self.nodes)
        return output_of(self.binary, *arguments, "--servers", servers, stdin=stdin)

    def problems(self) -> list[str]:
        return super().problems() or json.loads(self.cli("cluster", "status", "--json"))["problems"]


class Dev(Millrace):
    """The three nodes of `millrace dev`, which cannot be taken down one by one."""

    def __init__(self, binary: Path):
        super().__init__(binary, 3, {})

    def heal(self) -> None:
        if self.processes:
            return
        flags = ["--dir", self.folder / "data", "--port-offset", self.ports.offset]
        self.processes[0] = Process(self.folder / "dev", self.binary, "dev", *flags)
        self.await_health()

    def close(self) -> None:
        try:
            for process in self.processes.values():
                process.stop(signal.SIGINT)
        finally:
            super().close()


class Locked(Millrace):
    """TLS and a login, other than on the Kafka listener `inside`. Every user has one password."""

    PASSWORD = "correct horse"

    def __init__(self, binary: Path):
        super().__init__(binary, 3, {})
        self.ca, self._password = self.folder / "ca.pem", self.folder / "password"
        self._password.write_text(self.PASSWORD)
        self.settings = {"auth.admin.password.file": self._password, "tls.ca.file": self.ca}
        self.settings["listener.security.protocol.map"] = "inside:PLAINTEXT"
        self.login = self.login_as("admin", "SCRAM-SHA-256")
        self.issue_certificates()

    def kafka_flags(self, node: int) -> list[str]:
        listeners = f"outside={self.address(node, KAFKA)},inside={self.address(node, INSIDE)}"
        return ["--kafka-listen", listeners]

    def issue_certificates(self) -> None:
        hosts = [f"{node}=127.0.0.1" for node in self.nodes]
        output_of(self.binary, "tls", "create", "--dir", self.folder, *hosts)

    def login_as(self, user: str, mechanism: str) -> dict[str, str]:
        return {
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(self.ca),
            "sasl.mechanism": mechanism,
            "sasl.username": user,
            "sasl.password": self.PASSWORD,
        }

    def command(self, node: int) -> list[object]:
        stem = self.folder / f"node-{node}"
        files = [f"--set=tls.cert.file={stem}.pem", f"--set=tls.key.file={stem}-key.pem"]
        return [*super().command(node), *files]

    def cli(self, *arguments: object, stdin: str = "") -> str:
        login = ["--tls-ca", self.ca, "--user", "admin", "--password-file", self._password]
        return super().cli(*arguments, *login, stdin=stdin)


class BehindNat(Millrace):
    """Each node has a second listener, which clients know only by a forwarder's address."""

    def __init__(self, binary: Path):
        super().__init__(binary, 3, {})
        self.forwarders = {
            node: Forwarder(self.address(node, FORWARDED), self.address(node, OUTSIDE))
            for node in self.nodes
        }

    def kafka_flags(self, node: int) -> list[str]:
        listeners = f"inside={self.address(node, KAFKA)},outside={self.address(node, OUTSIDE)}"
        advertised = f"outside={self.address(node, FORWARDED)}"
        return ["--kafka-listen", listeners, "--kafka-advertise", advertised]

    def close(self) -> None:
        super().close()
        for forwarder in self.forwarders.values():
            forwarder.close()
