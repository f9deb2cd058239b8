"""Waits for conditions. The deadline only turns a hang into a failure."""

import time
from collections.abc import Callable

PATIENCE_SECONDS = 90


def await_equal(
    what: str, expected: object, observe: Callable[[], object], seconds: float = PATIENCE_SECONDS
) -> None:
    deadline = time.monotonic() + seconds
    while (actual := observe()) != expected:
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up on {what}\nexpected: {expected!r}\nactual:   {actual!r}")
        time.sleep(0.05)


def await_true(what: str, holds: Callable[[], object]) -> None:
    await_equal(what, True, lambda: bool(holds()))
