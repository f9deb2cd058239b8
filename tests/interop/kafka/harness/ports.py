"""Finds free loopback ports."""

import contextlib
import random
import socket
from collections.abc import Sequence

# Below the ports that the kernel gives to outgoing connections, and apart from the Rust tests'.
CANDIDATES = range(30_000, 32_000)


def loopback(port: int) -> str:
    return f"127.0.0.1:{port}"


def free_shift(ports: Sequence[int]) -> int:
    """Returns a number which, added to each of `ports`, gives a free port."""
    shifts = range(CANDIDATES.start - min(ports), CANDIDATES.stop - max(ports))
    # A suite that runs beside this one may have chosen ports that it has yet to bind.
    for shift in random.sample(shifts, len(shifts)):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in ports:
                held.enter_context(socket.create_server(("127.0.0.1", port + shift)))
            return shift
    raise OSError(f"too few ports are free in {CANDIDATES}")
