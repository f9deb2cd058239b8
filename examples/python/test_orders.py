"""A test against a broker of its own. It needs `millrace` on the PATH."""

import json
import subprocess
from collections.abc import Iterator

import grpc
import pytest
from millrace.v1.record_pb2 import FetchRequest, ProduceRequest, Record
from millrace.v1.record_pb2_grpc import RecordServiceStub


@pytest.fixture
def servers() -> Iterator[str]:
    command = ["millrace", "dev", "--ephemeral", "--topic", "orders:1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as broker:
        assert broker.stdout
        yield json.loads(broker.stdout.readline())["servers"]
        broker.terminate()


def test_an_order_comes_back(servers: str) -> None:
    with grpc.insecure_channel(servers) as channel:
        stub = RecordServiceStub(channel)
        stub.Produce(ProduceRequest(topic="orders", records=[Record(value=b"ann tea")]))
        fetched = stub.Fetch(FetchRequest(topic="orders"))
    assert [record.value for record in fetched.records] == [b"ann tea"]
