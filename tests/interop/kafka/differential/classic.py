"""A classic group and its members, on both brokers at once."""

import struct
from collections.abc import Callable
from typing import Any

from differential.both import Both, unique
from differential.side import Condition
from differential.wire import Message

PATIENT_MS = 120_000


def subscription(*topics: str, note: str = "") -> bytes:
    """A consumer's metadata in version 0, with the note as its assignor's own data."""
    names = b"".join(struct.pack(">h", len(topic)) + topic.encode() for topic in topics)
    return struct.pack(">hi", 0, len(topics)) + names + struct.pack(">i", len(note)) + note.encode()


def offsets(topic: Message, *partitions: dict[str, Any]) -> dict[str, Any]:
    """A topic's entry in a commit. A partition's index is its place, unless it gives one."""
    entries = [{"PartitionIndex": index} | fields for index, fields in enumerate(partitions)]
    return {"Name": topic.Name, "TopicId": topic.TopicId, "Partitions": entries}


def at(topic: Message, *values: int) -> dict[str, Any]:
    return offsets(topic, *({"CommittedOffset": value} for value in values))


class Group:
    def __init__(self, both: Both, *topics: Message):
        self.both, self.name = both, unique("group")
        self.topics = [topic.Name for topic in topics]
        self.node = both.coordinator(self.name)

    def send(self, api: str, version: int, **fields: Any) -> Message:
        return self.both.send(api, version, to=self.node, **{"GroupId": self.name} | fields)

    def describe(self, until: Condition = bool, version: int = 6) -> Message:
        asked = {"to": self.node, "until": lambda it: until(it.Groups[0]), "Groups": [self.name]}
        return Message(self.both.send("DescribeGroups", version, **asked).Groups[0])

    def await_state(self, state: str, members: int) -> None:
        self.describe(lambda it: (it.GroupState, len(it.Members)) == (state, members))

    def commit(self, *topics: dict[str, Any], version: int = 9, **fields: Any) -> Message:
        return self.send("OffsetCommit", version, Topics=list(topics), **fields)

    def fetch(
        self,
        named: list[tuple[Message, list[int]]] | None = None,
        version: int = 9,
        until: Condition = bool,
        **fields: Any,
    ) -> Message:
        """Returns the part of the answer that is about this group."""

        def own(answer: Message) -> Message:
            return Message(answer.Groups[0]) if version >= 8 else answer

        topics = named and [
            {"Name": topic.Name, "PartitionIndexes": indexes}
            | ({"TopicId": topic.TopicId} if version >= 8 else {})
            for topic, indexes in named
        ]
        group = {"GroupId": self.name, "Topics": topics}
        asked = {"Groups": [group | fields]} if version >= 8 else group
        answer = self.both.send(
            "OffsetFetch", version, self.node, lambda it: until(own(it)), **asked
        )
        return own(answer)

    def committed(self) -> list[int]:
        topics = self.fetch().Topics
        return [partition.CommittedOffset for topic in topics for partition in topic.Partitions]

    def forget(self, topic: Message, *indexes: int) -> Message:
        partitions = [{"PartitionIndex": index} for index in indexes]
        return self.send("OffsetDelete", 0, Topics=[{"Name": topic.Name, "Partitions": partitions}])

    def delete(self, version: int = 2) -> Message:
        answer = self.both.send("DeleteGroups", version, to=self.node, GroupsNames=[self.name])
        return Message(answer.Results[0])

    def settle(self, *members: "Member") -> None:
        """Brings an empty group to a stable generation, which the first member leads."""
        leader, *followers = members
        leader.join()
        for count, member in enumerate(followers, 2):
            member.start_join()
            self.await_state("PreparingRebalance", count)
        if followers:
            leader.join()
        for member in followers:
            member.finish_join()
        for member in members:
            assert member.sync(*members).ErrorCode == "NONE"


class Member:
    """It has a connection of its own. `fields` change each of its JoinGroup requests."""

    def __init__(
        self, group: Group, name: str, version: int = 9, static: bool = False, **fields: Any
    ):
        self.group, self.name, self.version, self.fields = group, name, version, fields
        self.instance = name if static else None
        self.id: Any = ""
        self.generation: Any = -1
        self.note = name
        self.protocol = {"ProtocolType": "consumer", "ProtocolName": "range"}
        self.joining: Callable[[], Message] | None = None
        self.connection = group.both.connect(group.node, client_id=name)

    def reconnect(self) -> None:
        self.connection.close()
        self.connection = self.group.both.connect(self.group.node, client_id=self.name)
        self.joining = None

    def names(self) -> dict[str, Any]:
        return {"MemberId": self.id, "GroupInstanceId": self.instance}

    def request(self, **changes: Any) -> dict[str, Any]:
        metadata = subscription(*self.group.topics, note=self.note)
        usual = {
            "GroupId": self.group.name,
            "SessionTimeoutMs": PATIENT_MS,
            "RebalanceTimeoutMs": PATIENT_MS,
            "ProtocolType": "consumer",
            "Protocols": [{"Name": "range", "Metadata": metadata}],
        }
        return usual | self.names() | self.fields | changes

    def try_join(self, **changes: Any) -> Message:
        """Sends one request, and remembers nothing of its answer."""
        return self.connection.send("JoinGroup", self.version, **self.request(**changes))

    def get_id(self) -> None:
        answer = self.try_join()
        assert answer.ErrorCode == "MEMBER_ID_REQUIRED"
        self.id = answer.MemberId

    def start_join(self) -> None:
        if self.version >= 4 and not self.id and not self.instance:
            self.get_id()
        self.joining = self.connection.start("JoinGroup", self.version, **self.request())

    def finish_join(self) -> Message:
        assert self.joining
        answer, self.joining = self.joining(), None
        if answer.ErrorCode == "NONE":
            assert isinstance(answer.GenerationId, int), "both count the same generations"
            self.id, self.generation = answer.MemberId, answer.GenerationId
            self.protocol = {name: answer.get(name, it) for name, it in self.protocol.items()}
        return answer

    def join(self) -> Message:
        self.start_join()
        return self.finish_join()

    def start_sync(
        self, *members: "Member", version: int = 5, **changes: Any
    ) -> Callable[[], Message]:
        """As the leader, it gives each of the members its own name for an assignment."""
        shares = [{"MemberId": each.id, "Assignment": each.name.encode()} for each in members]
        usual = {"GroupId": self.group.name, "GenerationId": self.generation, "Assignments": shares}
        return self.connection.start(
            "SyncGroup", version, **usual | self.protocol | self.names() | changes
        )

    def sync(self, *members: "Member", version: int = 5, **changes: Any) -> Message:
        return self.start_sync(*members, version=version, **changes)()

    def heartbeat(self, version: int = 4, **changes: Any) -> Any:
        fields = {"GenerationId": self.generation} | self.names() | changes
        return self.group.send("Heartbeat", version, **fields).ErrorCode

    def commit(self, *topics: dict[str, Any], version: int = 9, **changes: Any) -> Message:
        fields = {"GenerationIdOrMemberEpoch": self.generation} | self.names() | changes
        return self.group.commit(*topics, version=version, **fields)

    def leave(self, version: int = 5, **changes: Any) -> Message:
        names = self.names() | changes
        return self.group.send("LeaveGroup", version, MemberId=names["MemberId"], Members=[names])
