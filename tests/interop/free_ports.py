"""Prints the first of a run of free loopback ports, given the run's length."""

import contextlib
import socket
import sys

# Below the ports that the kernel gives to outgoing connections, and apart from the Rust tests'.
CANDIDATES = range(30_000, 32_000)


def all_free(ports: range) -> bool:
    with contextlib.ExitStack() as held:
        try:
            for port in ports:
                held.enter_context(socket.create_server(("127.0.0.1", port)))
        except OSError:
            return False
    return True


length = int(sys.argv[1])
for first in CANDIDATES[::length]:
    if all_free(range(first, first + length)):
        print(first)
        break
else:
    sys.exit(f"no {length} ports in a row are free in {CANDIDATES}")
