"""Writes each record in upper case, exactly once: processor SERVERS GROUP SOURCE TARGET"""

import asyncio
import itertools
import sys
import uuid

from grpc import aio
from millrace.v1.group_pb2 import ConsumeRequest, Join, Output, Transact
from millrace.v1.group_pb2_grpc import GroupServiceStub
from millrace.v1.record_pb2 import Record

SILENCE = 5  # Seconds. A node that is alive sends something at least every second.


def transform(record: Record) -> Record:
    if record.HasField("value"):  # A record without one deletes its key.
        record.value = record.value.upper()
    return record


async def process(servers: str, group: str, source: str, target: str) -> None:
    join = Join(group=group, topics=[source], member_id=str(uuid.uuid4()), keepalive=True)
    for server in itertools.cycle(servers.split(",")):
        join.attachment += 1  # Shuts out the last call, and so takes over its partitions at once.
        try:
            async with aio.insecure_channel(server) as channel:
                call = GroupServiceStub(channel).Consume()
                await asyncio.wait_for(call.write(ConsumeRequest(join=join)), SILENCE)
                events = aiter(call)
                while event := await asyncio.wait_for(anext(events), SILENCE):
                    if event.HasField("records"):
                        output = Output(topic=target, records=map(transform, event.records.records))
                        transact = Transact(outputs=[output], offsets=[event.records.next])
                        await call.write(ConsumeRequest(transact=transact))
                        await call.write(ConsumeRequest(credit=1))
                    elif event.HasField("revoked"):
                        await call.write(ConsumeRequest(release=event.revoked))
                    elif event.HasField("partition_error"):
                        print(event, file=sys.stderr)
        except (aio.AioRpcError, asyncio.InvalidStateError, TimeoutError):
            trailers = dict(list(await call.trailing_metadata()))
            if trailers.get("millrace-retriable") == "false":
                if trailers["millrace-code"] != "ERROR_CODE_MEMBER_FENCED":
                    sys.exit(await call.details())
            print(f"{server}: {await call.details()}", file=sys.stderr)
        await asyncio.sleep(0.1)


if __name__ == "__main__":
    asyncio.run(process(*sys.argv[1:]))
