"""Members of a group of the consumer protocol, which remember what they have been told."""

from typing import Any

from differential.both import Both, unique
from differential.side import succeeds
from differential.wire import Codec, Message, Reader

GROUP_RESOURCE = 32
TIMEOUT_MS = 120_000
# Kafka otherwise assigns in the background, and a moment later.
PROMPT = {"consumer.assignment.interval.ms": "0", "consumer.assignor.offload.enable": "false"}


def versioned(name: str, version: int, **fields: Any) -> bytes:
    """A classic consumer's subscription or assignment."""
    return version.to_bytes(2) + Codec(f"ConsumerProtocol{name}", version).encode(fields)


class Group:
    def __init__(self, both: Both, topic: Message):
        self.both, self.topic, self.name = both, topic, unique("group")
        self.coordinator = both.coordinator(self.name)
        resource = {"ResourceType": GROUP_RESOURCE, "ResourceName": self.name}
        configs = [{"Name": name, "Value": value} for name, value in PROMPT.items()]
        changes = [resource | {"Configs": configs}]
        both.kafka.ask(1, "IncrementalAlterConfigs", 1, succeeds, Resources=changes)

        def is_prompt(answer: Message) -> bool:
            return PROMPT.items() <= {it.Name: it.Value for it in answer.Results[0].Configs}.items()

        asked = [resource | {"ConfigurationKeys": None}]
        for node in both.kafka.addresses:
            both.kafka.ask(node, "DescribeConfigs", 4, is_prompt, Resources=asked)

    def send(self, api: str, version: int, **fields: Any) -> Message:
        return self.both.send(api, version, self.coordinator, **{"GroupId": self.name} | fields)

    def describe(self, version: int = 1, **fields: Any) -> Message:
        asked = {"GroupIds": [self.name]} | fields
        answer = self.both.send("ConsumerGroupDescribe", version, self.coordinator, **asked)
        return Message(answer.Groups[0])


class Member:
    def __init__(self, group: Group, id: Any, instance: str | None):
        self.group, self.id, self.instance = group, id, instance
        self.epoch: Any = 0

    def commit(
        self, *indexes: int, epoch: Any = None, topic: Message | None = None, version: int = 9
    ) -> list[Any]:
        """Returns each partition's error code."""
        partitions = [{"PartitionIndex": index, "CommittedOffset": 0} for index in indexes]
        answer = self.group.send(
            "OffsetCommit",
            version,
            MemberId=self.id,
            GroupInstanceId=self.instance,
            GenerationIdOrMemberEpoch=self.epoch if epoch is None else epoch,
            Topics=[{"Name": (topic or self.group.topic).Name, "Partitions": partitions}],
        )
        return [partition.ErrorCode for partition in answer.Topics[0].Partitions]


class Polling(Member):
    """A member of the consumer protocol. It asks for `range`, whose result is defined."""

    def __init__(self, group: Group, id: str, instance: str | None = None, version: int = 1):
        super().__init__(group, id, instance)
        self.version, self.topics = version, [group.topic.Name]
        self.assigned: list[Message] = []

    @property
    def partitions(self) -> list[int]:
        """Of the group's topic."""
        own = (it for it in self.assigned if it.TopicId == self.group.topic.TopicId)
        return sorted(index for topic in own for index in topic.Partitions)

    def ask(self, **fields: Any) -> Message:
        """A heartbeat whose answer is lost."""
        own = {"MemberId": self.id, "MemberEpoch": self.epoch, "InstanceId": self.instance}
        return self.group.send("ConsumerGroupHeartbeat", self.version, **own | fields)

    def heartbeat(self, **fields: Any) -> Message:
        answer = self.ask(**fields)
        if answer.ErrorCode == "NONE":
            self.id, self.epoch = answer.MemberId, answer.MemberEpoch
            if answer.Assignment:
                self.assigned = answer.Assignment.TopicPartitions
        return answer

    def report(self, **fields: Any) -> Message:
        return self.heartbeat(**{"TopicPartitions": self.assigned} | fields)

    def everything(self) -> dict[str, Any]:
        """What a client sends when it joins, and after a failure."""
        return {
            "RebalanceTimeoutMs": TIMEOUT_MS,
            "SubscribedTopicNames": self.topics,
            "ServerAssignor": "range",
            "TopicPartitions": self.assigned,
        }

    def join(self, **fields: Any) -> Message:
        self.epoch, self.assigned = 0, []
        return self.heartbeat(**self.everything() | fields)

    def leave(self) -> Message:
        return self.ask(MemberEpoch=-2 if self.instance else -1)


class Classic(Member):
    """A classic consumer. A cooperative one holds on to its partitions while it joins."""

    def __init__(self, group: Group, instance: str | None = None, is_cooperative: bool = False):
        super().__init__(group, "", instance)
        self.is_cooperative = is_cooperative
        self.partitions: list[int] = []

    def joining(self, version: int = 3) -> dict[str, Any]:
        """`version` is the subscription's."""
        name = self.group.topic.Name
        owned = [{"Topic": name, "Partitions": self.partitions}] if self.is_cooperative else []
        subscription = versioned(
            "Subscription", version, Topics=[name], OwnedPartitions=owned, RackId="north"
        )
        return {
            "GroupId": self.group.name,
            "MemberId": self.id,
            "GroupInstanceId": self.instance,
            "SessionTimeoutMs": TIMEOUT_MS,
            "RebalanceTimeoutMs": TIMEOUT_MS,
            "ProtocolType": "consumer",
            "Protocols": [{"Name": "turns", "Metadata": subscription}],
        }

    def join(self, version: int = 9, **fields: Any) -> Message:
        answer = self.group.send("JoinGroup", version, **self.joining() | fields)
        if answer.ErrorCode == "MEMBER_ID_REQUIRED":
            self.id = answer.MemberId
            return self.join(version, **fields)
        if answer.ErrorCode == "NONE":
            self.id, self.epoch = answer.MemberId, answer.GenerationId
        return answer

    def ask(self, api: str, version: int, **fields: Any) -> Message:
        own = {"MemberId": self.id, "GenerationId": self.epoch, "GroupInstanceId": self.instance}
        return self.group.send(api, version, **own | fields)

    def sync(self, version: int = 5, **fields: Any) -> Message:
        protocol = {"ProtocolType": "consumer", "ProtocolName": "turns"}
        answer = self.ask("SyncGroup", version, **protocol | fields)
        if answer.ErrorCode == "NONE":
            # A difference has been noted, and the scenario goes on with Kafka's answer.
            assignment = getattr(answer.Assignment, "kafka", answer.Assignment)
            dealt = Codec("ConsumerProtocolAssignment", 0).decode(Reader(assignment[2:]))
            self.partitions = sorted(i for it in dealt.AssignedPartitions for i in it.Partitions)
        return answer

    def dealt(self, *indexes: int, user_data: bytes | None = None) -> dict[str, Any]:
        """An entry of a leader's SyncGroup."""
        topics = [{"Topic": self.group.topic.Name, "Partitions": list(indexes)}]
        assignment = versioned("Assignment", 3, AssignedPartitions=topics, UserData=user_data)
        return {"MemberId": self.id, "Assignment": assignment}

    def heartbeat(self, version: int = 4, **fields: Any) -> Message:
        return self.ask("Heartbeat", version, **fields)

    def leave(self) -> Message:
        leaving = [{"MemberId": self.id, "GroupInstanceId": self.instance}]
        return self.group.send("LeaveGroup", 5, Members=leaving)
