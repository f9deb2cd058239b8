"""The clients of the matrix, and the runner's end of the conversation with each one's driver."""

import itertools
import json
import re
import sys
import threading
from pathlib import Path

from harness.cluster import Cluster
from harness.jvm import BUILD, FLAGS
from harness.process import Process, output_of
from harness.waiting import await_true

DRIVERS = Path(__file__).with_name("drivers")
INSTALLED = BUILD / "matrix"


def _java(folder: Path, version: str) -> list[object]:
    (client,) = folder.glob(f"kafka-clients-{version}.*.jar")
    libraries = [*BUILD.glob("java/lib/jackson-*.jar"), *BUILD.glob("java/lib/slf4j-*.jar")]
    classpath = ":".join(map(str, [INSTALLED / "classes", client, *libraries]))
    quiet = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
    return ["java", *FLAGS, quiet, "-cp", classpath, "Driver"]


_PYTHON = INSTALLED / "venv/bin/python"

# How each driver is started. The bootstrap addresses follow.
COMMANDS = {
    **{f"java-{v}": _java(INSTALLED / "jars", v) for v in ["2.8", "3.4", "3.7", "3.9"]},
    "java-4": _java(BUILD / "java/lib", "4"),
    "librdkafka": [sys.executable, DRIVERS / "python/librdkafka_driver.py"],
    **{name: [INSTALLED / "go-driver", name] for name in ["franz-go", "Sarama", "kafka-go"]},
    "KafkaJS": ["env", f"NODE_PATH={INSTALLED}/node_modules", "node", DRIVERS / "node/driver.js"],
    "kafka-python": [_PYTHON, DRIVERS / "python/kafka_python_driver.py"],
    "aiokafka": [_PYTHON, DRIVERS / "python/aiokafka_driver.py"],
}


class Unsupported(Exception):
    """The client has no call for the command that this names."""


class Refused(AssertionError):
    """The client raised an error."""


class Driver:
    def __init__(self, client: str, cluster: Cluster, folder: Path):
        self.client = client
        self._ports = [cluster.address(node).split(":")[1] for node in cluster.nodes]
        stem = folder / client.replace(".", "-")
        self.process = Process(stem, *COMMANDS[client], cluster.bootstrap)
        self._output = stem.with_suffix(".out").open("rb")
        self._unfinished_line = b""
        self._events: dict[int, list[dict]] = {}
        self._ids = itertools.count()
        self._lock = threading.Lock()

    def close(self) -> None:
        self.process.kill()
        self._output.close()

    def start(self, command: str, **arguments: object) -> "Call":
        call = Call(self, next(self._ids), command)
        self.tell(id=call.id, command=command, **arguments)
        return call

    def tell(self, **message: object) -> None:
        self.process.assert_running()
        with self._lock:
            self.process.tell(json.dumps(message))

    def events(self, id: int) -> list[dict]:
        """What the driver has said about one call so far."""
        self.process.assert_running()
        with self._lock:
            text = self._unfinished_line + self._output.read()
            *lines, self._unfinished_line = text.split(b"\n")
            for event in map(json.loads, lines):
                self._events.setdefault(event["id"], []).append(event)
            return list(self._events.get(id, []))

    def packets_sent(self) -> dict[str, int]:
        """For each open connection to the cluster, by its local address. The kernel counts them."""
        to_cluster = " or ".join(f"dport = :{port}" for port in self._ports)
        sockets = output_of("ss", "--tcp", "-inpHO", "state", "established", to_cluster)
        pattern = rf"^\d+\s+\d+\s+(\S+) .*pid={self.process.pid},.* data_segs_out:(\d+)"
        return {local: int(count) for local, count in re.findall(pattern, sockets, re.MULTILINE)}


class Call:
    """One command that a driver is carrying out, or has carried out."""

    def __init__(self, driver: Driver, id: int, command: str):
        self._driver, self.id, self._command = driver, id, command

    def events(self, *names: str) -> list[dict]:
        """Raises an error if the command has failed."""
        events = self._driver.events(self.id)
        for event in events[-1:]:
            if event["event"] == "unsupported":
                raise Unsupported(self._command)
            if event["event"] == "failed":
                raise Refused(f"{self._command} failed: {event['error']}")
        return [event for event in events if event["event"] in names]

    def result(self) -> object:
        await_true(f"the end of {self._command}", lambda: self.events("done"))
        return self.events("done")[0]["result"]

    def cancel(self) -> None:
        self._driver.tell(id=self.id, command="stop")

    def stop(self) -> None:
        self.cancel()
        self.result()
