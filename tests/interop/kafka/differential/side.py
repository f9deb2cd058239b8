"""Talks to one of the two clusters."""

import base64
import contextlib
import hashlib
import hmac
import socket
import struct
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from harness.waiting import PATIENCE_SECONDS

from differential.records import read_batches
from differential.wire import Codec, Message, Reader, spec

# The answer of a broker that hangs up.
CLOSED = Message(Closed=True)

Condition = Callable[[Message], object]
Login = tuple[str, str]


def structures(value: Any) -> Iterator[Message]:
    """Every structure in a message, at any depth."""
    if isinstance(value, Message):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else []:
        yield from structures(item)


def errors(answer: Message) -> set[Any]:
    """Every error code in an answer, other than NONE."""
    fields = (field for structure in structures(answer) for field in structure.items())
    return {code for name, code in fields if name.endswith("ErrorCode")} - {"NONE"}


def succeeds(answer: Message) -> bool:
    return answer != CLOSED and not errors(answer)


def repeat(ask: Callable[[], Message], until: Condition) -> Message:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not until(answer := ask()):
        assert time.monotonic() < deadline, f"gave up waiting; the last answer was {answer}"
        time.sleep(0.02)
    return answer


class Socket:
    def __init__(self, address: str):
        host, port = address.split(":")
        self._socket = socket.create_connection((host, int(port)), PATIENCE_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")
        self._last_id = 0
        self.is_closed = False

    def close(self) -> None:
        self.is_closed = True
        self._input.close()
        self._socket.close()

    def write_frame(self, frame: bytes) -> None:
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(struct.pack(">i", len(frame)) + frame)

    def read_frame(self) -> bytes | None:
        with contextlib.suppress(ConnectionError):
            if length := self._input.read(4):
                return self._input.read(int.from_bytes(length))
        self.is_closed = True
        return None

    def write(
        self,
        api: str,
        version: int,
        fields: dict[str, Any],
        spoil: Callable[[bytes], bytes] = bytes,
        client_id: str | None = "differential",
    ) -> Callable[[], Message]:
        """Returns what waits for the answer. Answers must be read in order."""
        self._last_id += 1
        id, codec = self._last_id, Codec(f"{api}Request", version)
        header = {
            "RequestApiKey": spec(f"{api}Request").key,
            "RequestApiVersion": version,
            "CorrelationId": id,
            "ClientId": client_id,
        }
        frame = Codec("RequestHeader", 1 + codec.is_flexible).encode(header) + codec.encode(fields)
        self.write_frame(spoil(frame))
        return lambda: self._read(api, version, id)

    def _read(self, api: str, version: int, id: int) -> Message:
        if (frame := self.read_frame()) is None:
            return CLOSED
        # A client must be able to read this answer before it knows any version.
        is_first = api == "ApiVersions"
        codec = Codec(f"{api}Response", 0 if is_first and frame[4:6] == b"\0\x23" else version)
        reader = Reader(frame)
        header = Codec("ResponseHeader", int(codec.is_flexible and not is_first)).decode(reader)
        assert header.CorrelationId == id, f"{api} got the answer to another request"
        answer = codec.decode(reader)
        assert not reader.left, f"the answer to {api} has {reader.left} bytes too many"
        for structure in structures(answer):
            if isinstance(structure.get("Records"), bytes):
                structure["Records"] = read_batches(structure.Records)
        return answer

    def ask(self, api: str, version: int, **fields: Any) -> Message:
        return self.write(api, version, fields)()

    def log_in(self, login: Login) -> None:
        scram = Scram(*login)
        assert succeeds(self.ask("SaslHandshake", 1, Mechanism="SCRAM-SHA-256"))
        challenge = self.ask("SaslAuthenticate", 2, AuthBytes=scram.first()).AuthBytes
        answer = self.ask("SaslAuthenticate", 2, AuthBytes=scram.final(challenge))
        assert succeeds(answer), answer


class Scram:
    """The client's two messages (RFC 5802)."""

    def __init__(self, user: str, password: str, hash: str = "sha256"):
        self._hello, self._password, self._hash = f"n={user},r={uuid.uuid4().hex}", password, hash

    def first(self) -> bytes:
        return f"n,,{self._hello}".encode()

    def final(self, challenge: bytes) -> bytes:
        told = dict(part.split("=", 1) for part in challenge.decode().split(","))
        salt, reply = base64.b64decode(told["s"]), f"c=biws,r={told['r']}"
        salted = hashlib.pbkdf2_hmac(self._hash, self._password.encode(), salt, int(told["i"]))
        key = hmac.digest(salted, b"Client Key", self._hash)
        exchange = f"{self._hello},{challenge.decode()},{reply}".encode()
        signature = hmac.digest(hashlib.new(self._hash, key).digest(), exchange, self._hash)
        proof = bytes(left ^ right for left, right in zip(key, signature, strict=True))
        return f"{reply},p={base64.b64encode(proof).decode()}".encode()


class Side:
    """One cluster. Nothing that is asked through this class is compared."""

    def __init__(self, address: str, login: Login | None):
        self.login, self.addresses = login, {1: address}
        brokers = self.ask(1, "Metadata", 12, Topics=[]).Brokers
        self.addresses = {each.NodeId: f"{each.Host}:{each.Port}" for each in brokers}

    def connect(self, node: int, login: Login | None) -> Socket:
        connection = Socket(self.addresses[node])
        if login:
            connection.log_in(login)
        return connection

    def ask(
        self, node: int, api: str, version: int, until: Condition = bool, **fields: Any
    ) -> Message:
        with contextlib.closing(self.connect(node, self.login)) as connection:
            return repeat(lambda: connection.ask(api, version, **fields), until)

    def describe(self, topic: str, until: Condition, node: int = 1) -> Message:
        asked = {"Topics": [{"Name": topic}], "AllowAutoTopicCreation": False}
        answer = self.ask(node, "Metadata", 12, lambda it: until(it.Topics[0]), **asked)
        answer.Topics[0].Partitions.sort(key=lambda partition: partition.PartitionIndex)
        return Message(answer.Topics[0])

    def await_topic(self, topic: str, partitions: int) -> Message:
        """Waits until every node tells the same of a healthy topic, and its leaders serve it."""

        def is_healthy(found: Message) -> bool:
            in_sync = all(len(it.IsrNodes) == len(it.ReplicaNodes) for it in found.Partitions)
            return succeeds(found) and len(found.Partitions) == partitions and in_sync

        def leaders(found: Message) -> object:
            return found.TopicId, [(it.LeaderId, it.LeaderEpoch) for it in found.Partitions]

        def views() -> Message:
            return Message(All=[self.describe(topic, is_healthy, node) for node in self.addresses])

        agreed = repeat(views, lambda it: all(leaders(v) == leaders(it.All[0]) for v in it.All))
        for partition in agreed.All[0].Partitions:
            end = {"PartitionIndex": partition.PartitionIndex, "Timestamp": -1}
            topics = [{"Name": topic, "Partitions": [end]}]
            self.ask(partition.LeaderId, "ListOffsets", 7, succeeds, ReplicaId=-1, Topics=topics)
        return Message(agreed.All[0])

    def coordinator(self, key: str, is_transactional: bool) -> int:
        """Waits until the coordinator has loaded its state."""
        found = self.ask(1, "FindCoordinator", 3, succeeds, Key=key, KeyType=int(is_transactional))
        loading = {"NOT_COORDINATOR", "COORDINATOR_LOAD_IN_PROGRESS", "COORDINATOR_NOT_AVAILABLE"}
        api, field = ("DescribeGroups", "Groups")
        if is_transactional:
            api, field = ("DescribeTransactions", "TransactionalIds")
        self.ask(found.NodeId, api, 0, lambda it: not errors(it) & loading, **{field: [key]})
        return int(found.NodeId)
