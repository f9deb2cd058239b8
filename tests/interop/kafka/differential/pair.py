"""A value that is one thing for Kafka and another for Millrace, such as a topic's id."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

KAFKA, MILLRACE = SIDES = ("kafka", "millrace")


@dataclass(frozen=True)
class Pair:
    """An answer holds one where the sides differ. In a request, each side is sent its own half."""

    kafka: Any
    millrace: Any

    def __add__(self, other: Any) -> Any:
        return each(lambda left, right: left + right, self, other)

    def __sub__(self, other: Any) -> Any:
        return each(lambda left, right: left - right, self, other)


def pair(kafka: Any, millrace: Any) -> Any:
    return kafka if kafka == millrace else Pair(kafka, millrace)


def half(value: Any, side: str) -> Any:
    """The value as one side knows it."""
    if isinstance(value, Pair):
        return getattr(value, side)
    if isinstance(value, dict):
        return type(value)({key: half(item, side) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(half(item, side) for item in value)
    return value


def each(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function for each side, with that side's halves of the arguments."""
    return pair(*(function(*half(arguments, side)) for side in SIDES))
