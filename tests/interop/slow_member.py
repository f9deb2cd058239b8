"""A member whose handler blocks: slow_member.py SERVER GROUP TOPIC [SECONDS_PER_RECORD]"""

import queue
import sys
import time

import grpc
from millrace.v1.group_pb2 import Commit, ConsumeRequest, Join
from millrace.v1.group_pb2_grpc import GroupServiceStub


def consume(server: str, group: str, topic: str, seconds_per_record: str = "0") -> None:
    requests: queue.SimpleQueue[ConsumeRequest] = queue.SimpleQueue()
    join = Join(group=group, topics=[topic], session_timeout_ms=2000, max_records=10)
    requests.put(ConsumeRequest(join=join))
    with grpc.insecure_channel(server) as channel:
        for event in GroupServiceStub(channel).Consume(iter(requests.get, None)):
            if event.HasField("records"):
                for record in event.records.records:
                    print(record.value.decode(), flush=True)
                    time.sleep(float(seconds_per_record))  # No heartbeat is needed meanwhile.
                requests.put(ConsumeRequest(commit=Commit(offsets=[event.records.next])))
                requests.put(ConsumeRequest(credit=1))
            elif event.HasField("revoked"):
                requests.put(ConsumeRequest(release=event.revoked))
            elif event.committed.HasField("error") or event.HasField("partition_error"):
                print(event, file=sys.stderr)


if __name__ == "__main__":
    consume(*sys.argv[1:])
