"""The clusters that tests can ask for. One runs at a time, and lasts until another is wanted."""

from pathlib import Path

from harness.cluster import Cluster
from harness.kafka import Kafka
from harness.millrace import BehindNat, Dev, Locked, Millrace

# In the order in which they run.
LAYOUTS = ["dev", "shared", "impatient", "nat", "locked"]

NODES_AND_SETTINGS = {
    "shared": (3, {"replica.lag.time.max.ms": 3000, "group.consumer.session.timeout.ms": 8000}),
    "impatient": (1, {"connections.max.idle.ms": 2000, "auto.create.topics.enable": "false"}),
}


class Clusters:
    def __init__(self, broker: str, millrace: Path):
        self._broker, self._millrace = broker, millrace
        self._layout: str | None = None
        self._current: Cluster | None = None

    def get(self, layout: str) -> Cluster:
        if self._broker == "kafka" and layout == "dev":
            layout = "shared"
        if layout != self._layout:
            self.close()
            self._current = self._build(layout)
            self._current.open()
            self._layout = layout
        return self._current

    def close(self) -> None:
        closing, self._current, self._layout = self._current, None, None
        if closing:
            closing.close()

    def _build(self, layout: str) -> Cluster:
        if self._broker == "kafka":
            return Kafka(*NODES_AND_SETTINGS[layout])
        if layout == "dev":
            return Dev(self._millrace)
        if layout == "locked":
            return Locked(self._millrace)
        if layout == "nat":
            return BehindNat(self._millrace)
        return Millrace(self._millrace, *NODES_AND_SETTINGS[layout])
