"""The fixtures of the suite."""

import signal

import pytest
from harness.process import Process, output_of
from stage import Stage


def pytest_configure(config):
    if output_of("ip", "route"):
        raise pytest.UsageError("this needs a network namespace of its own; start it with ./run")
    output_of("ip", "link", "set", "lo", "up")
    # The processes are in groups of their own, so only the fixtures can stop them.
    for request in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(request, signal.default_int_handler)


@pytest.fixture
def spawn(tmp_path):
    """Starts a process that ends with the test."""
    processes = []

    def spawn(name: str, *command: object) -> Process:
        processes.append(Process(tmp_path / name, *command))
        return processes[-1]

    yield spawn
    for process in processes:
        process.kill()
        print(f"--- {process.name}\n{process.tail(15)}")


@pytest.fixture
def stage(tmp_path, spawn):
    stage = Stage(tmp_path, spawn)
    yield stage
    stage.close()
