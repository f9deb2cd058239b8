"""The differences from Kafka that stand, each with the reason why it serves users better.

A difference is written `Api.Field[element].Field: Kafka's value != Millrace's value`. One that
matches a pattern in `everywhere` is accepted in any scenario. Any other is accepted only inside
`with both.differing(ENTRY, pattern)`. A whole run fails if an entry has not occurred.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Accepted:
    what: str
    why: str
    everywhere: tuple[str, ...] = ()


def entries() -> list[Accepted]:
    return [value for value in globals().values() if isinstance(value, Accepted)]
