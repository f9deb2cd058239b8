"""Loopback ports that stay reserved for one cluster, even while its nodes are down.

A cluster's ports are the default ones moved by an offset, as with `dev --port-offset`. Listening on
one more port claims the offset against other clusters, in this process or another.

Run as a program, this file prints an offset, and holds the claim until its standard input closes.
"""

import contextlib
import random
import socket
import sys

HOST = "127.0.0.1"
MAX_NODES = 3

KAFKA, PEER, GRPC, OUTSIDE, FORWARDED, HTTP = range(6)
# Node 1's ports before the offset is added. OUTSIDE and FORWARDED are no defaults of Millrace's.
FIRST_PORTS = {KAFKA: 9092, PEER: 7500, GRPC: 7400, OUTSIDE: 7700, FORWARDED: 7800, HTTP: 7600}
# These give ports above those of tests/kit, and below the kernel's for outgoing connections.
OFFSETS = range(22_000, 22_100, MAX_NODES + 1)


def loopback(port: int) -> str:
    return f"{HOST}:{port}"


class Ports:
    """The ports of up to three nodes, reserved until `release`."""

    def __init__(self) -> None:
        # In random order, so that a closed cluster's lingering clients seldom meet the next one.
        for offset in random.sample(OFFSETS, len(OFFSETS)):
            with contextlib.suppress(OSError):
                self._claim, self.offset = _claim(offset), offset
                return
        raise OSError(f"no offset in {OFFSETS} gives free ports")

    def address(self, node: int, listener: int) -> str:
        assert 1 <= node <= MAX_NODES
        return loopback(FIRST_PORTS[listener] + self.offset + node - 1)

    def release(self) -> None:
        self._claim.close()


def _claim(offset: int) -> socket.socket:
    """Raises OSError if the offset is claimed, or if one of its ports is in use."""
    with contextlib.ExitStack() as on_failure:
        claim = socket.create_server((HOST, FIRST_PORTS[GRPC] + offset + MAX_NODES))
        on_failure.enter_context(claim)
        for first in FIRST_PORTS.values():
            for index in range(MAX_NODES):
                socket.create_server((HOST, first + offset + index)).close()
        on_failure.pop_all()
        return claim


if __name__ == "__main__":
    ports = Ports()
    print(ports.offset, flush=True)
    sys.stdin.read()
