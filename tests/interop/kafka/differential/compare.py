"""What counts as the same answer.

Every field must be equal, other than these:

- An id that a broker makes up may differ, but one of Kafka's always goes with one of Millrace's.
- So may an epoch, which must also keep its order within its partition, producer or group.
- A time from a broker's clock must be about the other broker's.
- A node's id must name a node, a list of them must be as long, and an address must be that node's.
- The wording of a message is free, and so is the order of an array unless it carries meaning.

A value that stands for "none", such as -1, always has to be equal.
"""

import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from differential.pair import KAFKA, MILLRACE, Pair, pair
from differential.wire import NIL, Message

IDS = {
    "ClusterId": "cluster",
    "TopicId": "topic",
    "MemberId": "member",
    "Leader": "member",
    "ProducerId": "producer",
}
LEADER_EPOCHS = {"Epoch", "LeaderEpoch", "PartitionLeaderEpoch"}
GROUP_EPOCHS = {"GenerationId", "MemberEpoch", "GroupEpoch", "AssignmentEpoch"}
# The fields that say whose epoch one is.
SCOPES = {"GroupId", "ProducerId"}
TIMES = {
    *["Timestamp", "BaseTimestamp", "MaxTimestamp", "LastTimestamp"],
    *["LogAppendTimeMs", "TransactionStartTimeMs"],
}
NODES = {"NodeId", "BrokerId", "LeaderId", "ControllerId"}
NODE_LISTS = {"ReplicaNodes", "IsrNodes", "OfflineReplicas", "Replicas"}
# Numbers of which a client learns only whether there is one.
COUNTERS = {"CoordinatorEpoch", "FinalizedFeaturesEpoch"}
# Sizes on a broker's disk, which depend on that disk and on the broker's own file format.
COUNTERS |= {"TotalBytes", "UsableBytes", "PartitionSize"}
# Text and bytes of which it is compared only whether there are any.
OPAQUE = {"AuthBytes", "LogDir"}
WORDING = {"ErrorMessage", "BatchIndexErrorMessage", "Documentation"}
# Arrays whose order carries meaning, by the end of their path.
ORDERED = (".Records", ".Headers", ".Synonyms", ".FilterResults", "CreateAcls.Results")
# The fields by which an array's element is matched with the other side's.
KEYS = [
    *["ApiKey", "ResourceType", "ResourceName", "Name", "Topic", "TopicName", "TopicId", "Key"],
    *["GroupId", "TransactionalId", "PartitionIndex", "Partition", "Index", "BatchIndex"],
    *["MemberId", "ProducerId", "NodeId", "BrokerId", "User"],
]
MAPPED = {*IDS, *LEADER_EPOCHS, *GROUP_EPOCHS, *TIMES, *NODES, *NODE_LISTS, *COUNTERS, *OPAQUE}


class Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = Absent()


@dataclass(frozen=True)
class Difference:
    path: str
    kafka: Any
    millrace: Any

    def __str__(self) -> str:
        return f"{self.path}: {self.kafka!r:.300} != {self.millrace!r:.300}"


def is_none(value: Any) -> bool:
    return value in (None, ABSENT, "", b"", NIL) or isinstance(value, int) and value < 0


class Comparer:
    """Remembers, for one scenario, which of Kafka's ids and epochs go with which of Millrace's."""

    def __init__(self, addresses: Pair):
        self._addresses = addresses
        self._started = time.time() * 1000
        self._known: dict[object, set[tuple[Any, Any]]] = defaultdict(set)
        self._topic_ids: dict[str, object] = {}
        self._found: list[Difference] = []

    def compare(
        self, api: str, request: dict[str, Any], kafka: Message, millrace: Message
    ) -> tuple[Message, list[Difference]]:
        """Returns the two answers as one, with a `Pair` wherever they are not equal."""
        self._found = []
        if kafka.keys() != millrace.keys():
            merged = Message({key: Pair(kafka.get(key), millrace.get(key)) for key in kafka})
            closed = ["closed" if "Closed" in it else it for it in (kafka, millrace)]
            return merged, [Difference(api, *closed)]
        scope = {name: value for name, value in request.items() if name in SCOPES}
        return self._structure(api, kafka, millrace, scope), self._found

    def _structure(
        self, path: str, kafka: Message, millrace: Message, outer: dict[str, Any]
    ) -> Message:
        scope, merged = self._scope(kafka, outer), Message()
        for name in kafka | millrace:
            left, right = kafka.get(name, ABSENT), millrace.get(name, ABSENT)
            if name in ("Host", "Port") and "Port" in kafka:
                merged[name] = pair(left, right)
                if name == "Port":
                    addresses = self._address(kafka, KAFKA), self._address(millrace, MILLRACE)
                    self._value(f"{path}.Address", "Address", *addresses, scope)
            else:
                merged[name] = self._value(f"{path}.{name}", name, left, right, scope)
        return merged

    def _scope(self, kafka: Message, outer: dict[str, Any]) -> dict[str, Any]:
        """Which topic, partition, group and producer a structure speaks of, in Kafka's terms."""
        scope = outer | {name: value for name, value in kafka.items() if name in SCOPES}
        name, id = kafka.get("Name") or kafka.get("Topic"), kafka.get("TopicId", NIL)
        if name and id != NIL:
            self._topic_ids[name] = id
        if name or id != NIL:
            scope["Topic"] = self._topic_ids.get(name, name) if name else id
        for index in {"PartitionIndex", "Partition", "Index"} & kafka.keys():
            scope["Partition"] = kafka[index]
        return scope

    def _address(self, structure: Message, side: str) -> str:
        node = structure.get("NodeId", structure.get("BrokerId"))
        address = f"{structure.Host}:{structure.Port}"
        return "the node's" if getattr(self._addresses, side).get(node) == address else address

    def _value(self, path: str, name: str, kafka: Any, millrace: Any, scope: dict[str, Any]) -> Any:
        if isinstance(kafka, Message) and isinstance(millrace, Message):
            return self._structure(path, kafka, millrace, scope)
        if isinstance(kafka, list) and isinstance(millrace, list) and name not in NODE_LISTS:
            if any(isinstance(element, Message) for element in kafka + millrace):
                return [
                    self._value(f"{path}[{label}]", "", left, right, scope)
                    for label, left, right in self._match(path, kafka, millrace)
                ]
            if not path.endswith(ORDERED):
                kafka, millrace = sorted(kafka), sorted(millrace)
        if not self._agree(name, kafka, millrace, scope):
            self._found.append(Difference(path, kafka, millrace))
        return pair(kafka, millrace)

    def _match(
        self, path: str, kafka: list[Message], millrace: list[Message]
    ) -> list[tuple[object, Any, Any]]:
        """Puts each element beside its counterpart, with a label. They come sorted by that."""
        if path.endswith(ORDERED):
            both = zip_longest(kafka, millrace, fillvalue=ABSENT)
            return [(index, left, right) for index, (left, right) in enumerate(both)]
        groups: dict[str, tuple[list[Message], list[Message]]] = defaultdict(lambda: ([], []))
        for side, elements in enumerate((kafka, millrace)):
            for element in sorted(elements, key=_unmapped):
                groups[self._label(element, side)][side].append(element)
        return [
            (label, left, right)
            for label in sorted(groups, key=lambda label: (label.isdigit() and int(label), label))
            for left, right in zip_longest(*groups[label], fillvalue=ABSENT)
        ]

    def _label(self, element: Message, side: int) -> str:
        """An id is given as Kafka knows it, or as `new`."""
        parts: list[str] = []
        for name in (name for name in KEYS if name in element):
            value = element[name]
            if name in NODES or name == "TopicId" and parts or value is None:
                continue
            if name in IDS and not is_none(value):
                value = next((it[0] for it in self._known[IDS[name]] if it[side] == value), "new")
            parts.append(str(value))
            if name in ("Name", "Topic", "GroupId", "TransactionalId"):
                break
        return " ".join(parts)

    def _agree(self, name: str, kafka: Any, millrace: Any, scope: dict[str, Any]) -> bool:
        if name in WORDING:
            return True
        if is_none(kafka) or is_none(millrace):
            return bool(kafka == millrace)
        if name == "SessionId":
            return bool(kafka) == bool(millrace)
        if name in IDS:
            return self._is_one_to_one(IDS[name], kafka, millrace)
        if name in LEADER_EPOCHS:
            partition = ("leader", scope.get("Topic"), scope.get("Partition"))
            return self._keeps_order(partition, kafka, millrace)
        if name == "CommittedLeaderEpoch":
            partition = ("leader", scope.get("Topic"), scope.get("Partition"))
            return kafka == millrace or (kafka, millrace) in self._known[partition]
        if name == "ProducerEpoch":
            return self._keeps_order((name, scope.get("ProducerId")), kafka, millrace)
        if name in GROUP_EPOCHS and kafka and millrace:
            return self._keeps_order(("group", scope.get("GroupId")), kafka, millrace)
        if name in TIMES and min(kafka, millrace) >= self._started - 1000:
            return bool(abs(kafka - millrace) <= time.time() * 1000 - self._started)
        if name in NODES:
            return kafka in self._addresses.kafka and millrace in self._addresses.millrace
        if name in NODE_LISTS:
            is_real = set(millrace) <= set(self._addresses.millrace)
            return is_real and len(set(kafka)) == len(set(millrace)) == len(millrace)
        return name in COUNTERS | OPAQUE or bool(kafka == millrace)

    def _is_one_to_one(self, kind: object, kafka: Any, millrace: Any) -> bool:
        known = self._known[kind]
        if any((kafka == left) != (millrace == right) for left, right in known):
            return False
        known.add((kafka, millrace))
        return True

    def _keeps_order(self, kind: object, kafka: int, millrace: int) -> bool:
        is_ordered = all((kafka < left) == (millrace < right) for left, right in self._known[kind])
        return is_ordered and self._is_one_to_one(kind, kafka, millrace)

    def forget_epochs(self, group: str) -> None:
        """For a group that has been deleted, whose epochs start over."""
        self._known.pop(("group", group), None)


def _unmapped(value: Any) -> str:
    """What is left of a value without the fields that may differ."""
    if isinstance(value, Message):
        address = {"Host", "Port"} if "Port" in value else set()
        free = MAPPED | WORDING | address | {"ProducerEpoch"}
        return str([_unmapped(item) for name, item in value.items() if name not in free])
    return str(sorted(map(_unmapped, value)) if isinstance(value, list) else value)
