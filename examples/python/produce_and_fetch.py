"""Produces three records and fetches them back, on nothing but generated stubs."""

import sys

import grpc
from millrace.v1 import error_pb2, record_pb2, record_pb2_grpc, topic_pb2, topic_pb2_grpc

TOPIC = "greetings"
GREETINGS = {"en": "hello", "fr": "bonjour", "ja": "こんにちは"}
TIMEOUT_SECONDS = 30
# A topic whose max.message.bytes is over the default can hold records beyond gRPC's 4 MiB.
OPTIONS = [("grpc.max_receive_message_length", -1)]


def produce(records: record_pb2_grpc.RecordServiceStub) -> dict[int, range]:
    """Stores the greetings, and returns the offsets that they got in each partition."""
    # With a producer id, sending this request again would store nothing twice.
    created = records.CreateProducer(record_pb2.CreateProducerRequest(), timeout=TIMEOUT_SECONDS)
    request = record_pb2.ProduceRequest(
        topic=TOPIC,
        producer=record_pb2.Producer(id=created.producer_id, sequence=0),
        records=[record_pb2.Record(key=k.encode(), value=v.encode()) for k, v in GREETINGS.items()],
    )
    stored = {}
    for result in records.Produce(request, timeout=TIMEOUT_SECONDS).results:
        # The node partitions by key, and each partition succeeds or fails by itself.
        if result.HasField("error"):
            sys.exit(f"{result.error.message} ({error_pb2.Outcome.Name(result.error.outcome)})")
        end = result.base_offset + len(result.record_indexes)
        stored[result.partition] = range(result.base_offset, end)
    return stored


def fetch(records: record_pb2_grpc.RecordServiceStub, partition: int, offsets: range) -> None:
    """Prints a partition's records from the first of `offsets` until it has passed the last."""
    offset = offsets.start
    while offset < offsets.stop:
        request = record_pb2.FetchRequest(
            topic=TOPIC, partition=partition, offset=offset, max_wait_ms=1000
        )
        response = records.Fetch(request, timeout=TIMEOUT_SECONDS)
        for record in response.records:
            key, value = record.key.decode(), record.value.decode()
            print(f"{TOPIC}-{partition}@{record.offset} {key}={value}")
        offset = response.next_offset


def main(server: str) -> None:
    with grpc.insecure_channel(server, OPTIONS) as channel:
        topics = topic_pb2_grpc.TopicServiceStub(channel)
        request = topic_pb2.CreateTopicRequest(name=TOPIC, if_not_exists=True)
        topics.CreateTopic(request, timeout=TIMEOUT_SECONDS)

        records = record_pb2_grpc.RecordServiceStub(channel)
        for partition, offsets in produce(records).items():
            fetch(records, partition, offsets)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:7400")
