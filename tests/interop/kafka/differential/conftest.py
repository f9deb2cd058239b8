"""The options and fixtures of the differential test."""

import random
import signal
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from differential.both import Both, Tally  # noqa: E402
from differential.brokers import NODES, Brokers  # noqa: E402

QUICK_SEEDS, LONG_SEEDS = 1, 20


def pytest_addoption(parser):
    parser.addoption("--millrace", type=Path, help="the binary to test")
    parser.addoption("--kafka", type=Path, help="the folder that was given to --keep-kafka")
    parser.addoption("--long", action="store_true", help="more seeds, and the slow scenarios")
    parser.addoption("--seed", type=int, default=1, help="the first seed")
    parser.addoption("--seeds", type=int, help="how many seeds")


def pytest_configure(config):
    # The clusters are in process groups of their own, so only the fixtures can stop them.
    for request in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(request, signal.default_int_handler)
    if not (binary := config.option.millrace).is_file():
        raise pytest.UsageError(f"{binary} is missing; run `cargo build`, or give --millrace PATH")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        option = metafunc.config.option
        count = option.seeds or (LONG_SEEDS if option.long else QUICK_SEEDS)
        metafunc.parametrize("seed", range(option.seed, option.seed + count))


def layout_of(test) -> str:
    return "locked" if test.get_closest_marker("locked") else "open"


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda test: ("tally" in test.name, list(NODES).index(layout_of(test))))
    for test in items:
        if test.get_closest_marker("long") and not config.option.long:
            test.add_marker(pytest.mark.skip(reason="needs --long"))


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    both = pyfuncitem.funcargs.get("both")
    try:
        result = yield
    except Exception:
        print(report(both.differences) if both else "")
        raise
    if both and both.differences:
        pytest.fail(report(both.differences), pytrace=False)
    return result


def report(differences: list[str], most: int = 25) -> str:
    heading = f"{len(differences)} answers differ (Kafka's value != Millrace's)"
    return "\n".join([heading, *differences[:most]])


@pytest.fixture(scope="session")
def tally() -> Tally:
    return Tally()


@pytest.fixture(scope="session")
def running():
    """The brokers by layout. One layout runs at a time."""
    running: dict[str, Brokers] = {}
    yield running
    for brokers in running.values():
        brokers.close()


@pytest.fixture
def both(running, tally, request):
    layout, option = layout_of(request.node), request.config.option
    if layout not in running:
        while running:
            running.popitem()[1].close()
        running[layout] = Brokers(layout, option.millrace.resolve(), option.kafka)
    millrace = running[layout].millrace
    both = Both(running[layout], tally)
    yield both
    try:
        millrace.assert_running()
        millrace.heal()
        both.close()
    except Exception:
        running.pop(layout).close()
        raise


@pytest.fixture
def rng(seed) -> random.Random:
    """A scenario that takes this runs once for each seed."""
    return random.Random(seed)
