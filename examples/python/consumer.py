"""Prints a topic's records as a member of a group: consumer SERVERS GROUP TOPIC"""

import asyncio
import itertools
import sys
import uuid

from grpc import aio
from millrace.v1.group_pb2 import Commit, ConsumeRequest, Join
from millrace.v1.group_pb2_grpc import GroupServiceStub

SILENCE = 5  # Seconds. A node that is alive sends something at least every second.


async def consume(servers: str, group: str, topic: str) -> None:
    join = Join(group=group, topics=[topic], member_id=str(uuid.uuid4()), keepalive=True)
    printed: dict[tuple[str, int], int] = {}  # What was not committed comes again in a new call.
    for server in itertools.cycle(servers.split(",")):
        join.attachment += 1  # Shuts out the last call, and so takes over its partitions at once.
        try:
            async with aio.insecure_channel(server) as channel:
                call = GroupServiceStub(channel).Consume()
                await asyncio.wait_for(call.write(ConsumeRequest(join=join)), SILENCE)
                events = aiter(call)
                while event := await asyncio.wait_for(anext(events), SILENCE):
                    if event.HasField("records"):
                        end = event.records.next
                        partition = (end.partition.topic_id, end.partition.partition)
                        for record in event.records.records:
                            if record.offset > printed.get(partition, -1):
                                sys.stdout.buffer.write(record.value + b"\n")
                                sys.stdout.buffer.flush()
                                printed[partition] = record.offset
                        await call.write(ConsumeRequest(commit=Commit(offsets=[end])))
                        await call.write(ConsumeRequest(credit=1))
                    elif event.HasField("revoked"):
                        await call.write(ConsumeRequest(release=event.revoked))
                    elif event.HasField("partition_error") or event.committed.HasField("error"):
                        print(event, file=sys.stderr)
        except (aio.AioRpcError, asyncio.InvalidStateError, TimeoutError):
            trailers = dict(list(await call.trailing_metadata()))
            if trailers.get("millrace-retriable") == "false":
                if trailers["millrace-code"] != "ERROR_CODE_MEMBER_FENCED":
                    sys.exit(await call.details())
            print(f"{server}: {await call.details()}", file=sys.stderr)
        await asyncio.sleep(0.1)


if __name__ == "__main__":
    asyncio.run(consume(*sys.argv[1:]))
