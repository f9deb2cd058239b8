"""What the Python drivers share. ../../README.md describes their commands."""

import asyncio
import inspect
import json
import logging
import sys
import threading
import traceback
from types import SimpleNamespace

BOOTSTRAP = sys.argv[1]
POLL_MS = 200
REPLICAS = 3

_output = threading.Lock()


class Call(SimpleNamespace):
    """One command, with its arguments as attributes."""

    running = True
    time = None

    def emit(self, event: str, **fields: object) -> None:
        with _output:
            print(json.dumps({"id": self.id, "event": event} | fields), flush=True)

    def deliver(self, partition: int, offset: int, key: bytes, value: bytes | None) -> None:
        text = (value or b"").decode()
        self.emit("record", partition=partition, offset=offset, key=key.decode(), value=text)

    def pairs(self) -> list[tuple[bytes, bytes]]:
        return [(each["key"].encode(), each["value"].encode()) for each in self.records]


def serve(commands: dict[str, object]) -> None:
    """Runs each command in a thread of its own, until standard input ends."""
    logging.basicConfig(format="%(asctime)s %(name)s %(message)s")
    calls = {}
    for line in sys.stdin:
        call = Call(**json.loads(line))
        if call.command == "stop":
            calls[call.id].running = False
            continue
        calls[call.id] = call
        if handler := commands.get(call.command):
            threading.Thread(target=_answer, args=(call, handler), daemon=True).start()
        else:
            call.emit("unsupported")


def _answer(call: Call, handler) -> None:
    try:
        result = handler(call)
        call.emit("done", result=asyncio.run(result) if inspect.iscoroutine(result) else result)
    except Exception:
        call.emit("failed", error=traceback.format_exc(-3))
