"""What a scenario uses to ask both brokers the same thing."""

import contextlib
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from differential.accepted import Accepted, entries
from differential.brokers import Brokers
from differential.compare import Comparer
from differential.pair import KAFKA, MILLRACE, SIDES, Pair, each, half, pair
from differential.side import CLOSED, Condition, Login, Side, errors, repeat, succeeds
from differential.wire import Message, spec

# Clients ask again after these, and when they occur is a matter of timing.
TRANSIENT = {"COORDINATOR_LOAD_IN_PROGRESS", "CONCURRENT_TRANSACTIONS"}

# An entry, its pattern, and the differences that have matched it.
Expected = tuple[Accepted, str, list[str]]


def unique(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex[:8]}"


@dataclass
class Tally:
    """What a whole run has compared."""

    # For each API and version, which of "good", "bad" and "closed" Kafka's answers have been.
    outcomes: dict[tuple[str, int], set[str]] = field(default_factory=lambda: defaultdict(set))
    listed: dict[int, range] = field(default_factory=dict)
    occurred: set[Accepted] = field(default_factory=set)


class Connection:
    """One connection to each side."""

    def __init__(self, both: "Both", to: Any, login: Login | None, client_id: str | None):
        self._both, self._client_id = both, client_id
        self.sockets = {side: both.sides[side].connect(half(to, side), login) for side in SIDES}

    def close(self) -> None:
        for socket in self.sockets.values():
            socket.close()

    def start(
        self, api: str, version: int, spoil: Callable[[bytes], bytes] = bytes, **fields: Any
    ) -> Callable[[], Message]:
        """Sends a request, changed by `spoil`. Call the result to await and compare the answers."""
        reads = [self._write(side, api, version, fields, spoil) for side in SIDES]
        return lambda: self._both.judge(api, version, fields, *(read() for read in reads))

    def send(
        self, api: str, version: int, until: Condition | None = None, **fields: Any
    ) -> Message:
        """Asks each side until its own answer satisfies `until`, and compares those answers."""
        is_final = until or (lambda answer: not errors(answer) & TRANSIENT)
        # Both are sent before either is awaited, so that the brokers wait at the same time.
        reads = {side: self._write(side, api, version, fields) for side in SIDES}

        def ask(side: str) -> Message:
            return (reads.pop(side, None) or self._write(side, api, version, fields))()

        def settle(side: str) -> Message:
            try:
                return repeat(lambda: ask(side), lambda it: it == CLOSED or is_final(it))
            except AssertionError as failure:
                raise AssertionError(f"{api} v{version} on {side}: {failure}") from None

        return self._both.judge(api, version, fields, *map(settle, SIDES))

    def _write(
        self,
        side: str,
        api: str,
        version: int,
        fields: dict[str, Any],
        spoil: Callable[[bytes], bytes] = bytes,
    ) -> Callable[[], Message]:
        return self.sockets[side].write(api, version, half(fields, side), spoil, self._client_id)


class Both:
    """Each answer is the two brokers' as one, with a `Pair` wherever they are not equal.

    A scenario goes on after a difference, and fails at its end with all of them. A node, as in
    `to`, is a number or a `Pair` of them.
    """

    def __init__(self, brokers: Brokers, tally: Tally):
        self.brokers, self._tally = brokers, tally
        tally.listed = brokers.listed
        self.sides: dict[str, Side] = brokers.sides
        self.kafka, self.millrace = self.sides[KAFKA], self.sides[MILLRACE]
        self.comparer = Comparer(Pair(self.kafka.addresses, self.millrace.addresses))
        self.differences: list[str] = []
        self._expected: list[Expected] = []
        self._connections: list[Connection] = []
        self._usual: dict[object, Connection] = {}
        self._topics: set[str] = set()

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        for side in self.sides.values() if self._topics else []:
            side.ask(1, "DeleteTopics", 5, TopicNames=list(self._topics), TimeoutMs=30_000)

    def versions(self, api: str) -> range:
        """Those that Millrace lists and that Kafka still has."""
        request = spec(f"{api}Request")
        listed = self.brokers.listed[request.key]
        return range(max(listed.start, request.versions.start), listed.stop)

    def connect(
        self, to: Any = 1, login: Login | bool = True, client_id: str | None = "differential"
    ) -> Connection:
        """A new connection. Where there are logins, it is the administrator's unless told."""
        user = self.kafka.login if login is True else login or None
        self._connections.append(Connection(self, to, user, client_id))
        return self._connections[-1]

    def send(
        self, api: str, version: int, to: Any = 1, until: Condition | None = None, **fields: Any
    ) -> Message:
        """`Connection.send` on the scenario's usual connection to a node."""
        usual = self._usual.get(to)
        if not usual or any(socket.is_closed for socket in usual.sockets.values()):
            self._usual[to] = self.connect(to)
        return self._usual[to].send(api, version, until, **fields)

    def judge(
        self, api: str, version: int, request: dict[str, Any], kafka: Message, millrace: Message
    ) -> Message:
        merged, differences = self.comparer.compare(api, half(request, KAFKA), kafka, millrace)
        outcome = "closed" if kafka == CLOSED else "bad" if errors(kafka) else "good"
        # Any request gets this in the middle of a login, which shows nothing about its API.
        if "ILLEGAL_SASL_STATE" not in errors(kafka):
            self._tally.outcomes[api, version].add(outcome)
        if unaccepted := [text for text in map(str, differences) if not self._accept(text)]:
            self.differences.append(
                "\n    ".join([f"{api} v{version} {request!r:.600}", *unaccepted])
            )
        return merged

    def _accept(self, difference: str) -> bool:
        standing: list[Expected] = [
            (entry, it, []) for entry in entries() for it in entry.everywhere
        ]
        matching = [it for it in self._expected + standing if re.search(it[1], difference)]
        for entry, _, seen in matching:
            self._tally.occurred.add(entry)
            seen.append(difference)
        return bool(matching)

    @contextlib.contextmanager
    def differing(self, entry: Accepted, pattern: str) -> Iterator[None]:
        """Accepts the differences that match the pattern, of which at least one must occur."""
        self._expected.append((entry, pattern, []))
        try:
            yield
        finally:
            _, _, seen = self._expected.pop()
        if not seen:
            self.differences.append(f"no difference matches {pattern!r}: {entry.what}")

    def name(self, prefix: str = "topic") -> str:
        """A new name. A topic that has it is deleted when the scenario ends."""
        self._topics.add(name := unique(prefix))
        return name

    def topic(
        self, partitions: int = 1, configs: dict[str, object] | None = None, name: str = ""
    ) -> Message:
        """Creates a topic, and returns what `await_topic` does."""
        name = name or self.name()
        new = {"Name": name, "NumPartitions": partitions, "ReplicationFactor": -1}
        new["Configs"] = [{"Name": key, "Value": str(it)} for key, it in (configs or {}).items()]
        for side in self.sides.values():
            answer = side.ask(1, "CreateTopics", 7, Topics=[new], TimeoutMs=30_000)
            assert succeeds(answer), answer
        return self.await_topic(name, partitions)

    def await_topic(self, name: str, partitions: int = 1) -> Message:
        """Returns Name, TopicId and Partitions, each with its LeaderId and LeaderEpoch."""
        found = [side.await_topic(name, partitions) for side in self.sides.values()]
        return self.comparer.compare("Metadata", {}, *found)[0]

    def delete_topic(self, name: str) -> None:
        for side in self.sides.values():
            assert succeeds(side.ask(1, "DeleteTopics", 5, TopicNames=[name], TimeoutMs=30_000))
        self.await_deletion(name)

    def await_deletion(self, topic: str) -> None:
        for side in self.sides.values():
            for node in side.addresses:
                side.describe(topic, lambda it: it.ErrorCode == "UNKNOWN_TOPIC_OR_PARTITION", node)

    def other_than(self, node: Any) -> Any:
        """Another node, such as a follower."""
        return each(lambda id: id % len(self.kafka.addresses) + 1, node)

    def coordinator(self, group: str) -> Any:
        return pair(*(side.coordinator(group, False) for side in self.sides.values()))

    def transaction_coordinator(self, transactional_id: str) -> Any:
        return pair(*(side.coordinator(transactional_id, True) for side in self.sides.values()))

    def elect(self, topic: Message, partition: int = 0) -> Message:
        """Gives a partition another leader, and returns the topic anew.

        Connections to the old leader end, and Millrace's other leaders may move too.
        """
        self.brokers.elect(topic.Name, partition)
        self._usual.clear()
        return self.await_topic(topic.Name, len(topic.Partitions))

    def elect_coordinator(self, key: str, is_transactional: bool = False) -> Any:
        """Gives a group or a transactional id another coordinator, and returns that node."""
        self.brokers.elect_coordinator(key, is_transactional)
        self._usual.clear()
        return pair(*(side.coordinator(key, is_transactional) for side in self.sides.values()))
