"""The options and fixtures of the suite."""

import signal
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness.clients import Clients  # noqa: E402
from harness.layouts import LAYOUTS, Clusters  # noqa: E402
from harness.process import Process  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--broker", choices=["millrace", "kafka"], default="millrace")
    parser.addoption("--millrace", type=Path, help="the binary to test")
    parser.addoption("--junit", default="", help="a pattern for the Java scenarios' method names")


def pytest_configure(config):
    # The clusters are in process groups of their own, so only the fixtures can stop them.
    for request in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(request, signal.default_int_handler)
    binary = config.option.millrace
    if config.option.broker == "millrace" and not binary.is_file():
        raise pytest.UsageError(f"{binary} is missing; run `cargo build`, or give --millrace PATH")


def layout_of(test) -> str:
    marker = test.get_closest_marker("layout")
    return marker.args[0] if marker else "shared"


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda test: LAYOUTS.index(layout_of(test)))
    for test in items:
        if config.option.broker == "kafka" and test.get_closest_marker("millrace_only"):
            test.add_marker(pytest.mark.skip(reason="tests Millrace alone"))


@pytest.fixture(scope="session")
def clusters(pytestconfig):
    clusters = Clusters(pytestconfig.option.broker, pytestconfig.option.millrace.resolve())
    yield clusters
    clusters.close()


def show_tails(processes) -> None:
    """pytest shows this only for a test that failed."""
    for process in processes:
        print(f"--- {process.name}\n{process.tail(15)}")


@pytest.fixture
def cluster(clusters, request):
    cluster = clusters.get(layout_of(request.node))
    yield cluster
    show_tails(cluster.processes.values())
    try:
        cluster.assert_running()
        cluster.heal()
    except Exception:
        clusters.close()
        raise


@pytest.fixture
def clients(cluster):
    clients = Clients(cluster.bootstrap, cluster.login)
    yield clients
    clients.close()


@pytest.fixture
def spawn(cluster, tmp_path):
    """Starts a process that ends with the test."""
    processes = []

    def spawn(name: str, *command: object) -> Process:
        processes.append(Process(tmp_path / name, *command))
        return processes[-1]

    yield spawn
    for process in processes:
        process.kill()
    show_tails(processes)


@pytest.fixture(params=["classic", "consumer"])
def protocol(request) -> str:
    """Each value of `group.protocol`."""
    return request.param
