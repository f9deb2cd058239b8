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


FEWER_APIS = Accepted(
    "ApiVersions lists no API or feature for share groups, streams groups, quotas, delegation "
    "tokens, telemetry or the work of Kafka's brokers and controllers",
    "A client that is told so fails at once with a clear error, or does without",
)
CREATED_AT_ONCE = Accepted(
    "The Metadata request that creates a topic is answered with that topic and its leaders",
    "The first write goes through without a wait, also from a client that does not ask again",
)
NO_INTERNAL_TOPICS = Accepted(
    "There is no __consumer_offsets or __transaction_state topic",
    "Groups and transactions have logs of their own, which need no sizing and no compaction, and "
    "which a client cannot damage",
)
STRANGERS_LEARN_NOTHING = Accepted(
    "A login as an unknown user fails only at its last step, and another request in the middle "
    "of a login is not answered",
    "Nobody can find out which users exist without a password",
)
