"""One client doing one job. Each public method is a step that jobs.toml can name."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing

from confluent_kafka import KafkaException, TopicPartition
from harness.clients import Clients, result, send, unique
from harness.waiting import await_equal, await_true

from matrix.driver import Call, Driver, Refused, Unsupported
from matrix.plan import Job, checks_that_fail
from matrix.reference import Log, stored

KEYS = 30
OUTPUT_PARTITIONS = 3
RECORDS_PER_FLOW = 60

# KafkaJS tries a dead coordinator for up to a minute, and waits up to 30 s more before it restarts.
RECOVERY_SECONDS = 180

# How long a reader is watched at the end of a log. One that waits there sends a few packets a
# second, and one that spins sends hundreds.
WATCH_SECONDS = 3
QUIET_PACKETS = 60


def _text(record: dict) -> str:
    return f"{record['key']}={record.get('value') or ''}"


def _by_key(records: list[str]) -> list[str]:
    """Each key's records keep their order."""
    return sorted(records, key=lambda record: record.split("=")[0])


def _or_error(observe: Callable[[], object]) -> Callable[[], object]:
    """A question may be refused until news of a change, or of a death, has reached every node."""

    def observed() -> object:
        try:
            return observe()
        except (KafkaException, Refused) as error:
            return error

    return observed


class Trial:
    def __init__(self, job: Job, driver: Driver, clients: Clients, logs: dict[str, Future[Log]]):
        self.job, self._driver, self._clients, self._logs = job, driver, clients, logs
        # What went wrong, by the name of the check.
        self.failures: dict[str, str] = {}
        self._abandoned = False
        self._name = unique(f"{job.name}-{driver.client}")
        self._calls: list[Call] = []
        self._members: dict[str, Call] = {}
        # The records that the runner has written, by partition and offset.
        self._written: list[list[str]] = []

    def run(self, steps: list[dict]) -> None:
        for step in steps:
            if self._abandoned:
                break
            arguments = {name: value for name, value in step.items() if name != "do"}
            try:
                getattr(self, step["do"])(**arguments)
            except Unsupported as command:
                self._abandon(str(command), "the client has no such call")
            except (AssertionError, KafkaException) as error:
                self._abandon(step["do"], f"{step}: {error}")

    def _abandon(self, check: str, reason: str) -> None:
        self.failures[check] = reason
        self._abandoned = True
        if self._driver.process.is_running():
            for call in self._calls:
                call.cancel()

    def _start(self, command: str, **arguments: object) -> Call:
        own = {"topic": self._name, "group": self._name}
        self._calls.append(self._driver.start(command, **own | arguments))
        return self._calls[-1]

    # Setting up, with the runner's client

    def create(self, partitions: int) -> None:
        self._clients.topic(partitions, self._name)
        self._written = [[] for _ in range(partitions)]

    def write(self, count: int) -> None:
        records = []
        for number in range(count):
            partition = number % len(self._written)
            log = self._written[partition]
            key, value = f"key-{number % KEYS}", f"{partition}-{len(log)}"
            records.append({"partition": partition, "key": key, "value": value})
            log.append(_text(records[-1]))
        send(self._clients.producer(), self._name, *records)

    def place_group(self, offset: int) -> None:
        place = [TopicPartition(self._name, 0, offset)]
        with closing(self._clients.consumer(self._name)) as outsider:
            placed = _or_error(lambda: outsider.commit(offsets=place, asynchronous=False)[0].error)
            await_equal("the error of a commit", None, placed)

    def trim(self, before: int) -> None:
        result(self._clients.admin.delete_records([TopicPartition(self._name, 0, before)]))

    # Writing

    def produce(self, count: int, size: int) -> None:
        records = [{"key": f"key-{n % KEYS}", "value": f"{n:0{size}}"} for n in range(count)]
        self._start("produce", records=records).result()
        self._await_stored(self._name, len(self._written), [_text(each) for each in records])

    def relay(self, count: int, endings: list[str]) -> None:
        """Copies the newest records in a transaction for each ending. One copy must be seen."""
        output = f"{self._name}-output"
        if not self._clients.partition_count(output):
            self._clients.topic(OUTPUT_PARTITIONS, output)
        for ending in endings:
            self._start("relay", output=output, count=count, ending=ending).result()
        self._await_stored(output, OUTPUT_PARTITIONS, self._written[0])
        self._await_commits()

    def _await_stored(self, topic: str, partitions: int, expected: list[str]) -> None:
        found = []

        def count() -> int:
            found[:] = stored(self._clients, topic, partitions)
            return min(len(found), len(expected))

        await_equal(f"the records of {topic}", len(expected), count)
        assert len(found) == len(expected), f"{len(found)} records, for {len(expected)} written"
        assert _by_key(found) == _by_key(expected), "a key's records are wrong, or out of order"

    # Groups

    def join(self, member: str) -> None:
        self._members[member] = self._start("consume")

    def leave(self, member: str) -> None:
        self._members.pop(member).stop()

    def await_sharing(self) -> None:
        """Until the members have equal shares of the partitions."""

        def shares() -> list[int]:
            group = result(self._clients.admin.describe_consumer_groups([self._name]))
            return [len(member.assignment.topic_partitions) for member in group.members]

        count = len(self._members)
        await_equal("the shares", [len(self._written) // count] * count, _or_error(shares))

    def flow(self) -> None:
        """Writes more. The group must deliver and commit that, and repeat nothing committed."""
        starts = [len(log) for log in self._written]
        seen = {name: len(call.events("record")) for name, call in self._members.items()}
        self.write(RECORDS_PER_FLOW)
        self._await_delivery(starts, seen)

    def await_reading(self, start: int) -> None:
        """The group must deliver and commit the records from this offset on, and no others."""
        self._await_delivery([start], dict.fromkeys(self._members, 0))

    def _await_delivery(self, starts: list[int], seen: dict[str, int]) -> None:
        expected = {
            (partition, offset): log[offset]
            for partition, log in enumerate(self._written)
            for offset in range(starts[partition], len(log))
        }

        def missing() -> list[tuple[int, int]]:
            delivered = set()
            for name, member in self._members.items():
                for record in member.events("record")[seen[name] :]:
                    place = record["partition"], record["offset"]
                    assert expected.get(place) == _text(record), f"{name} was given {record}"
                    delivered.add(place)
            return sorted(expected.keys() - delivered)

        await_equal("the records that the group has yet to deliver", [], missing, RECOVERY_SECONDS)
        self._await_commits()
        missing()
        for name, member in self._members.items():
            self._assert_no_gap(name, member.events("record")[seen[name] :])

    @staticmethod
    def _assert_no_gap(member: str, records: list[dict]) -> None:
        """A member may go back after a rebalance, but it may not jump ahead."""
        last = {}
        for record in records:
            partition, offset = record["partition"], record["offset"]
            assert offset <= last.get(partition, offset) + 1, f"{member} skipped to {record}"
            last[partition] = offset

    def _await_commits(self) -> None:
        partitions = [TopicPartition(self._name, id) for id in range(len(self._written))]
        ends = [len(log) for log in self._written]
        # librdkafka's admin client would go on asking a coordinator that has died.
        with closing(self._clients.consumer(self._name)) as onlooker:
            offsets = _or_error(lambda: [each.offset for each in onlooker.committed(partitions, 5)])
            await_equal("the group's offsets", ends, offsets, RECOVERY_SECONDS)

    # Reading a log

    def read_to_end(self, log: str) -> None:
        """Makes four checks, each of which can fail alone: `records`, `extras`, `end`, `quiet`."""
        source = self._logs[log].result()
        reader = self._start("read", topic=source.topic)

        def delivered() -> list[str]:
            return [_text(record) for record in reader.events("record")]

        await_true("the last record", lambda: source.holds[-1] in delivered())
        if "end" not in checks_that_fail(self._driver.client, self.job):
            await_true("the reader to know that it is at the end", lambda: reader.events("end"))
        packets = self._count_packets()
        records, events = delivered(), [each["event"] for each in reader.events("record", "end")]
        reader.stop()
        if [record for record in records if record in source.holds] != source.holds:
            self.failures["records"] = f"{len(records)} records, which start with {records[:12]}"
        if extras := set(records) - set(source.holds):
            self.failures["extras"] = f"the reader was also given {extras}"
        if "end" not in events or "record" in events[events.index("end") :]:
            self.failures["end"] = "the reader saw no end, or got records after it"
        if packets > QUIET_PACKETS:
            self.failures["quiet"] = f"{packets} packets in {WATCH_SECONDS} s at the end"

    def _count_packets(self) -> int:
        before = self._driver.packets_sent()
        time.sleep(WATCH_SECONDS)
        after = self._driver.packets_sent()
        assert before or after, "the reader has no connection to the cluster"
        return sum(count - before.get(local, 0) for local, count in after.items())

    def seek(self, log: str, second: int, first: str) -> None:
        source = self._logs[log].result()
        own_group = unique(self._name)
        time_ms = source.start_ms + second * 1000
        reader = self._start("read", topic=source.topic, group=own_group, time=time_ms)
        await_true("the end of the log", lambda: reader.events("end"))
        reader.stop()
        records = [_text(record) for record in reader.events("record")]
        assert records == source.holds[source.holds.index(first) :], f"read {records}"

    # Administration

    def call(self, command: str, **arguments: object) -> None:
        self._start(command, **arguments).result()

    def await_answer(self, command: str, answer: object, **arguments: object) -> None:
        await_equal(command, answer, _or_error(lambda: self._start(command, **arguments).result()))

    def await_listing(self, command: str, listed: bool) -> None:
        await_equal(command, listed, _or_error(lambda: self._name in self._start(command).result()))
