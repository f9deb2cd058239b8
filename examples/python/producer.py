"""Stores each line of standard input once, keyed by its first word: producer SERVERS TOPIC"""

import asyncio
import codecs
import itertools
import sys

from grpc import aio
from millrace.v1.record_pb2 import CreateProducerRequest, PublishRequest, Record
from millrace.v1.record_pb2_grpc import RecordServiceStub

SILENCE = 5  # Seconds. A node that is alive answers at least every second.


async def produce(servers: str, topic: str) -> None:
    lines = sys.stdin.buffer.read().removeprefix(codecs.BOM_UTF8).splitlines()
    records = [Record(key=line.split(b" ")[0], value=line) for line in lines if line]
    producer = acknowledged = 0
    for server in itertools.cycle(servers.split(",")):
        try:
            async with aio.insecure_channel(server) as channel:
                stub = RecordServiceStub(channel)
                if not producer:
                    created = await stub.CreateProducer(CreateProducerRequest(), timeout=SILENCE)
                    producer = created.producer_id
                # A record's number is its index, so a new call goes on from `acknowledged`.
                call = stub.Publish(
                    PublishRequest(
                        topic=topic, producer_id=producer, sequence=n, records=records[n : n + 100]
                    )
                    for n in range(acknowledged, len(records), 100)
                )
                responses = aiter(call)
                while acknowledged < len(records):
                    response = await asyncio.wait_for(anext(responses), SILENCE)
                    acknowledged = max(acknowledged, response.acknowledged)
                return
        except aio.AioRpcError as error:
            if dict(list(error.trailing_metadata())).get("millrace-retriable") == "false":
                sys.exit(f"after {acknowledged} records: {error.details()}")
            print(f"{server}: {error.details()}", file=sys.stderr)
        except TimeoutError:
            print(f"{server} is silent", file=sys.stderr)
        await asyncio.sleep(0.1)


if __name__ == "__main__":
    asyncio.run(produce(*sys.argv[1:]))
