"""Runs each language's producer, processor and consumer as one pipeline, through every fault."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from relay import Relay

EXAMPLES = Path(__file__).parents[3] / "examples"
LANGUAGES = ["python", "typescript", "go"]
ORDERS = [f"customer-{n % 17} order-{n} {'x' * 200}" for n in range(12_000)]
MAX_LINES = 60


def eventually(what, condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, f"never: {what}"
        time.sleep(0.05)


def by_key(lines):
    """A stable sort, so it keeps the order of each key's lines."""
    return sorted(lines, key=lambda line: line.split()[0])


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def start(stack, *command, **streams):
    process = stack.enter_context(subprocess.Popen(command, **streams))
    stack.callback(process.terminate)
    return process


@pytest.mark.parametrize("language", LANGUAGES)
def test_nothing_is_lost_doubled_or_reordered(language, stack, tmp_path):
    topics = ["--topic", "orders:4", "--topic", "shouted:3"]
    command = ["millrace", "dev", "--ephemeral", "--nodes", "3", "--json", *topics]
    dev = start(stack, *command, stdout=subprocess.PIPE)
    cluster = json.loads(dev.stdout.readline())
    pids = [node["pid"] for node in cluster["nodes"]]

    def millrace(line):
        command = ["millrace", *line.split(), "--servers", cluster["servers"]]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    # The producer gets through only what it is allowed, so every fault finds it in mid-stream.
    nodes = cluster["servers"].split(",")
    relays = [stack.enter_context(Relay(nodes, allowance)) for allowance in (0, 1 << 60, 1 << 60)]
    orders, printed = tmp_path / "orders", tmp_path / "printed"
    orders.write_text("".join(f"{order}\n" for order in ORDERS))
    run = EXAMPLES / language / "run"
    source, sink = stack.enter_context(orders.open()), stack.enter_context(printed.open("w"))
    producer = start(stack, run, "producer", relays[0].servers, "orders", stdin=source)
    others = [
        start(stack, run, "processor", relays[1].servers, "shouters", "orders", "shouted"),
        start(stack, run, "consumer", relays[2].servers, "printers", "shouted", stdout=sink),
    ]

    def printed_count():
        assert [process.poll() for process in others] == [None, None]
        return printed.read_text().count("\n")

    def flow():
        """Lets more orders through, and returns once the consumer has printed some of them."""
        stored = millrace("consume orders --until-end").count("\n")

        relays[0].allow(150_000)
        eventually("orders reach the consumer", lambda: printed_count() > stored)
        assert producer.poll() is None

    flow()
    for relay in relays:
        relay.cut()
    flow()
    millrace("topic resize orders --partitions 7")
    millrace("topic resize shouted --partitions 2 --yes")
    flow()
    # A frozen node closes no connection, so only its silence tells of it.
    frozen = pids[relays[0].node]
    stack.callback(subprocess.run, ["kill", "-CONT", str(frozen)], stderr=subprocess.DEVNULL)
    os.kill(frozen, signal.SIGSTOP)
    flow()
    os.kill(frozen, signal.SIGCONT)
    os.kill(pids[relays[1].node], signal.SIGKILL)
    flow()

    relays[0].allow(1 << 60)
    assert producer.wait(90) == 0
    eventually("every order is printed", lambda: printed_count() >= len(ORDERS))
    shouted = by_key(order.upper() for order in ORDERS)
    assert by_key(millrace("consume orders --until-end").splitlines()) == by_key(ORDERS)
    assert by_key(millrace("consume shouted --until-end").splitlines()) == shouted
    assert by_key(printed.read_text().splitlines()) == shouted


@pytest.mark.parametrize("language", LANGUAGES)
def test_an_error_that_no_retry_mends_ends_each_program(language, stack):
    dev = start(stack, "millrace", "dev", "--ephemeral", "--json", stdout=subprocess.PIPE)
    servers = json.loads(dev.stdout.readline())["servers"]
    for program, *arguments in (
        ["producer", "no/name"],
        ["consumer", "group", "no/name"],
        ["processor", "group", "no/name", "target"],
    ):
        command = [EXAMPLES / language / "run", program, servers, *arguments]
        ended = subprocess.run(command, input="a b\n", capture_output=True, text=True, timeout=90)
        assert (ended.returncode, "no/name" in ended.stderr) == (1, True), ended.stderr


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_file_as_people_save_it_comes_back_byte_for_byte(language, stack):
    command = ["millrace", "dev", "--ephemeral", "--topic", "orders:1", "--json"]
    servers = json.loads(start(stack, *command, stdout=subprocess.PIPE).stdout.readline())[
        "servers"
    ]
    run, saved = EXAMPLES / language / "run", b"\xef\xbb\xbfann tea\r\n\r\nbob caf\xe9"
    subprocess.run([run, "producer", servers, "orders"], input=saved, check=True, timeout=90)
    printed = start(stack, run, "consumer", servers, "g", "orders", stdout=subprocess.PIPE).stdout
    assert [printed.readline(), printed.readline()] == [b"ann tea\n", b"bob caf\xe9\n"]


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_missing_argument_shows_the_usage(language):
    ended = subprocess.run(
        [EXAMPLES / language / "run", "consumer"], capture_output=True, text=True
    )
    assert (ended.returncode, "SERVERS GROUP TOPIC" in ended.stderr) == (2, True)


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_example_test_passes(language):
    subprocess.run([EXAMPLES / language / "run", "test"], check=True, timeout=300)


def test_every_program_is_short():
    patterns = ["python/*.py", "typescript/*.ts", "go/*.go", "go/*/main.go"]
    lengths = {
        path: len(path.read_text().splitlines()) for it in patterns for path in EXAMPLES.glob(it)
    }
    assert len(lengths) >= 12
    assert {path: count for path, count in lengths.items() if count > MAX_LINES} == {}
