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
    "ApiVersions lists no API or feature for share groups, streams groups, setting quotas, "
    "delegation tokens, ListConfigResources, moving replicas or leaders, or the KRaft quorum",
    "A client that is told so fails at once with a clear error, or does without",
)
NO_INTERNAL_TOPICS = Accepted(
    "There is no __consumer_offsets or __transaction_state topic",
    "Groups and transactions have logs of their own, which need no sizing and no compaction, and "
    "which a client cannot damage",
)
STRANGERS_LEARN_NOTHING = Accepted(
    "A login as an unknown user fails only at its last step",
    "Nobody can find out which users exist without a password",
)
SURVIVES_A_NODE = Accepted(
    "A topic that asks for two replicas gets three, and min.insync.replicas is a majority unless "
    "it is given",
    "A Raft group of two stops with either node, and every write waits for a majority",
    (r"Configs\[min\.insync\.replicas\]\.(ConfigSource: [34] != 5|Synonyms\[)",),
)
LARGER_BATCHES = Accepted(
    "The default max.message.bytes is 3 MiB",
    "Every batch that Kafka takes by default fits, and every record still fits a gRPC message",
    (r"Configs\[max\.message\.bytes\].*Value: '1048588' != '3145728'",),
)
ANY_TIMESTAMP = Accepted(
    "By default a record's timestamp may be any time ahead",
    "A node with a wrong clock fails no write, and retention does not go by timestamps",
    (r"timestamp\.after\.max\.ms\].*Value: '3600000' != '9223372036854775807'",),
)
OLDER_SETTINGS = Accepted(
    "A topic takes the settings of Kafka 3 that Kafka 4.4 refuses",
    "A topic can be copied from any release of Kafka",
)
FIXED_NODE_SETTINGS = Accepted(
    "A node's settings cannot be changed through the API, and only those that tools read are shown",
    "A node runs as its configuration says, and shows no setting that it does not act on",
)
UNUSABLE_ENTRIES = Accepted(
    "An ACL or a credential that could never be used is refused, such as an ACL on a host's name",
    "No denial is stored to be ignored, and no request allows more than it meant to",
)
ANY_NODE_COORDINATES = Accepted(
    "Any node answers for any group or transactional id, so there is no NOT_COORDINATOR",
    "A client goes on through an election without an error, and without looking for the node",
)
STATIC_SUBSCRIPTION = Accepted(
    "A static member of a classic group that restarts with other topics starts a rebalance",
    "Kafka never assigns the added topic, whose records then wait unread",
)
NEW_PARTITIONS_START = Accepted(
    "When a topic grows, a group with offsets in it gets the first offset of each new partition",
    "With auto.offset.reset=latest, Kafka's group skips what is written before it notices them",
)
NAME_LIMITS = Accepted(
    "A group's name has 1 to 255 bytes, without control characters. A client id is cut to 255",
    "Every group can be named in the command line, in a grant and in a metric",
)
OWNERS_COMMIT = Accepted(
    "Under the consumer protocol, a commit for another member's partition is refused",
    "A late commit cannot overwrite the owner's, which would repeat or skip records",
)
QUICK_HEARTBEATS = Accepted(
    "Heartbeats of the consumer protocol come every second, and more often during a move",
    "A partition stands still for a second or so when it moves, and not for five to ten",
    (r"^ConsumerGroupHeartbeat\.HeartbeatIntervalMs: 5000 != (1000|100)$",),
)
STALE_MEMBERS_REJOIN = Accepted(
    "A fenced member of the consumer protocol can join again, also if it is static or its group "
    "is gone",
    "Kafka's UNRELEASED_INSTANCE_ID and GROUP_ID_NOT_FOUND stop a consumer that could go on",
)
GENTLE_DOWNGRADE = Accepted(
    "A group goes back to the classic protocol in a rebalance that waits for members to catch up",
    "No member is fenced and loses its last commit, and the leader knows that it leads",
)
HIDDEN_TOPICS = Accepted(
    "A classic group's description leaves out the topics that the caller has no right on",
    "A right on a group does not give away the names of other teams' topics",
)
TRIMMED_RECORDS_ARE_GONE = Accepted(
    "A trim that lands inside a batch takes the earlier records out of that batch",
    "Deleted records leave the disk, and no fetch or search gives them back",
)
MALFORMED_BATCHES = Accepted(
    "Every malformed batch gets INVALID_RECORD, also one that Kafka would store or answer with "
    "UNKNOWN_SERVER_ERROR",
    "No write is acknowledged with a part left out, and the error names the batch as its cause",
)
FIRST_SEQUENCE = Accepted(
    "A producer that a partition has never seen must start at sequence 0",
    "A second batch cannot overtake a first that was refused, which would then be lost",
)
LATE_REQUESTS = Accepted(
    "A request that may be from an earlier transaction of the same epoch has to be sent again",
    "A request that was held up never joins or ends the next transaction",
)
MARKERS = Accepted(
    "WriteTxnMarkers has the transaction's coordinator abort it, and commits nothing",
    "An operator's abort takes in the whole transaction, and nobody can commit a part of one",
)
