"""CreateAcls, DescribeAcls, DeleteAcls, and the operations that a user is told it may do."""

import contextlib

import pytest

from differential.accepted import UNUSABLE_ENTRIES
from differential.both import unique
from differential.brokers import USER
from differential.producers import produce_fields
from differential.records import batch
from differential.side import errors, succeeds

ANY = 1
TOPIC, GROUP, CLUSTER, TRANSACTION = 2, 3, 4, 5
MATCH, LITERAL, PREFIXED = 2, 3, 4
ALL, READ, WRITE, CREATE, DELETE, ALTER, DESCRIBE = range(2, 9)
DESCRIBE_CONFIGS, ALTER_CONFIGS, IDEMPOTENT_WRITE = 10, 11, 12
DENY, ALLOW = 2, 3


def acl(principal, name, operation=READ, kind=TOPIC, pattern=LITERAL):
    thing = {"ResourceType": kind, "ResourceName": name, "ResourcePatternType": pattern}
    entry = {"Principal": principal, "Host": "*", "Operation": operation, "PermissionType": ALLOW}
    return thing | entry


def denial(*arguments, **options):
    return acl(*arguments, **options) | {"PermissionType": DENY}


def matching(principal, name=None, operation=ANY, kind=ANY, pattern=ANY):
    thing = {"ResourceTypeFilter": kind, "ResourceNameFilter": name, "PatternTypeFilter": pattern}
    entry = {"PrincipalFilter": principal, "HostFilter": None, "Operation": operation}
    return thing | entry | {"PermissionType": ANY}


def await_count(both, principal, count):
    """Kafka answers a change before its brokers have acted on it."""

    def has_all(answer):
        return sum(len(it.Acls) for it in answer.Resources) == count

    both.send("DescribeAcls", 3, until=has_all, **matching(principal))


@contextlib.contextmanager
def granted(both, *acls):
    principal = acls[0]["Principal"]
    # Other scenarios grant the same user rights, and leave them.
    for side in both.sides.values():
        side.ask(1, "DeleteAcls", 3, Filters=[matching(principal)])
    await_count(both, principal, 0)
    try:
        assert succeeds(both.send("CreateAcls", 3, Creations=list(acls)))
        await_count(both, principal, len(acls))
        yield
    finally:
        both.send("DeleteAcls", 3, Filters=[matching(principal)])
        await_count(both, principal, 0)


@pytest.fixture
def principal(both):
    """A new user, which has to exist before Millrace grants it anything."""
    both.brokers.millrace.cli("user", "create", name := unique("user"), stdin=f"{USER[1]}\n")
    return f"User:{name}"


def test_a_cluster_without_logins_has_no_acls(both):
    for version in both.versions("CreateAcls"):
        for answer in (
            both.send("CreateAcls", version, Creations=[acl("User:*", "log")]),
            both.send("DescribeAcls", version, **matching(None)),
            both.send("DeleteAcls", version, Filters=[matching(None)]),
        ):
            assert errors(answer) == {"SECURITY_DISABLED"}


@pytest.mark.locked
def test_each_acl_is_created_or_refused_and_each_filter_lists_its_own(both, principal):
    good = acl(principal, "log")
    faults = [
        {"Operation": 99},
        {"ResourceName": ""},
        {"Principal": "x"},
        {"ResourceType": CLUSTER},
        {"PermissionType": 99},
        {"Host": ""},
        {"Host": "10.0.0.0/33"},
        {"Host": "::ffff:10.0.0.0/120"},
    ]
    filters = [matching(principal, "log"), matching(principal), matching(principal, operation=99)]
    for version in both.versions("CreateAcls"):
        assert succeeds(both.send("CreateAcls", version, Creations=[good, good]))
        both.send(
            "CreateAcls", version, Creations=[*(good | it for it in faults), acl(principal, "b")]
        )
        await_count(both, principal, 2)
        assert succeeds(both.send("DescribeAcls", version, **filters[0]))
        both.send("DeleteAcls", version, Filters=filters)
        await_count(both, principal, 0)
        assert succeeds(both.send("DeleteAcls", version, Filters=filters[:1]))


@pytest.mark.locked
def test_a_denial_that_could_never_apply_is_refused_with_its_whole_request(both, principal):
    creations = [acl(principal, "log"), denial(principal, "log") | {"Host": "example.com"}]
    with both.differing(UNUSABLE_ENTRIES, "'NONE' != 'INVALID_REQUEST'"):
        both.send("CreateAcls", 3, Creations=creations)
    assert both.millrace.ask(1, "DescribeAcls", 3, **matching(principal)).Resources == []
    both.kafka.ask(1, "DeleteAcls", 3, Filters=[matching(principal)])


@pytest.mark.locked
def test_a_sequence_of_grants_and_filters(both, principal, rng):
    things = [
        ("*", LITERAL),
        *((it, how) for it in ("a", "ab", "b") for how in (LITERAL, PREFIXED)),
    ]
    pool = [
        acl(principal, name, operation, kind, pattern) | {"PermissionType": effect, "Host": host}
        for name, pattern in things
        for kind in (TOPIC, GROUP, TRANSACTION)
        for operation in (ALL, DESCRIBE)
        for effect in (ALLOW, DENY)
        for host in ("*", "10.0.0.7", "10.0.0.0/24")
    ]

    def any_filter():
        name, operation = (
            rng.choice([None, "*", "a", "ab", "abc"]),
            rng.choice([ANY, ALL, DESCRIBE]),
        )
        kind, host = rng.choice([ANY, TOPIC, GROUP]), rng.choice([None, None, "*", "10.0.0.7"])
        entry = {"PermissionType": rng.choice([ANY, ALLOW, DENY]), "HostFilter": host}
        return matching(principal, name, operation, kind, rng.randint(1, 4)) | entry

    with granted(both, *rng.sample(pool, left := 120)):
        for _ in range(8):
            for _ in range(5):
                both.send("DescribeAcls", rng.randint(1, 3), **any_filter())
            answer = both.send("DeleteAcls", rng.randint(1, 3), Filters=[any_filter()])
            left -= len(answer.FilterResults[0].MatchingAcls)
            await_count(both, principal, left)


@pytest.mark.locked
def test_a_user_without_rights_sees_and_changes_no_acl(both):
    user = both.connect(login=USER)
    for answer in (
        user.send("CreateAcls", 3, Creations=[acl("User:alice", "log"), acl("x", "")]),
        user.send("DescribeAcls", 3, **matching(None)),
        user.send("DeleteAcls", 3, Filters=[matching(None)]),
    ):
        assert errors(answer) == {"CLUSTER_AUTHORIZATION_FAILED"}


def ask_for_operations(connection, topic, group):
    """Returns those on the topic."""
    topics, cluster = [{"Name": topic}], {"IncludeClusterAuthorizedOperations": True}
    connection.send("DescribeCluster", 1, **cluster)
    connection.send("DescribeTopicPartitions", 0, Topics=topics)
    connection.send("DescribeGroups", 5, Groups=[group], IncludeAuthorizedOperations=True)
    answer = connection.send(
        "Metadata", 10, Topics=topics, IncludeTopicAuthorizedOperations=True, **cluster
    )
    return answer.Topics[0].TopicAuthorizedOperations


def test_without_logins_every_operation_is_authorized(both):
    topic, group = both.topic().Name, unique("group")
    connection = both.connect(both.coordinator(group))
    assert ask_for_operations(connection, topic, group) & 1 << ALTER_CONFIGS


@pytest.mark.locked
@pytest.mark.parametrize(
    ("on_topic", "on_group", "on_cluster"),
    [
        ([READ], [READ], [DESCRIBE, IDEMPOTENT_WRITE]),
        ([WRITE, DELETE], [DESCRIBE], [ALTER]),
        ([ALL], [ALL], [IDEMPOTENT_WRITE]),
        ([ALTER, ALTER_CONFIGS], [DELETE], [DESCRIBE, ALTER_CONFIGS]),
    ],
)
def test_a_user_is_told_the_operations_that_it_was_granted(both, on_topic, on_group, on_cluster):
    topic, group, alice = both.topic().Name, unique("group"), f"User:{USER[0]}"
    both.coordinator(group)
    acls = [acl(alice, topic, operation) for operation in on_topic]
    acls += [acl(alice, group, operation, GROUP) for operation in on_group]
    acls += [acl(alice, "kafka-cluster", operation, CLUSTER) for operation in on_cluster]
    with granted(both, *acls):
        assert ask_for_operations(both.connect(login=USER), topic, group) & 1 << DESCRIBE


@pytest.mark.locked
def test_a_sequence_of_denials_and_hosts_decides_what_a_user_may_do(both, rng):
    topic, alice = both.topic(), f"User:{USER[0]}"
    names = [(topic.Name, LITERAL), ("*", LITERAL), (topic.Name[:-1], PREFIXED), ("x", PREFIXED)]
    hosts = ["*", "*", "127.0.0.1", "127.0.0.0/8", "127.0.0.2", "10.0.0.0/8", "::/0"]
    user, end = both.connect(login=USER), [{"PartitionIndex": 0, "Timestamp": -1}]

    def some(make, count, operations):
        choices = [(name, how, it) for name, how in names for it in operations]
        return [
            make(alice, name, operation, TOPIC, how) | {"Host": rng.choice(hosts)}
            for name, how, operation in rng.sample(choices, count)
        ]

    for _ in range(25):
        grants = some(acl, 3, [ALL, READ, WRITE, DELETE, ALTER, DESCRIBE])
        denials = some(denial, 2, [ALL, READ, WRITE, ALTER, DESCRIBE_CONFIGS])
        with granted(both, *grants, *denials):
            asked = {"Topics": [{"Name": topic.Name}], "AllowAutoTopicCreation": False}
            user.send("Metadata", 12, IncludeTopicAuthorizedOperations=True, **asked)
            user.send("InitProducerId", 4, TransactionalId=None)
            user.send("Produce", 9, **produce_fields(topic, batch("a")))
            user.send(
                "ListOffsets", 7, ReplicaId=-1, Topics=[{"Name": topic.Name, "Partitions": end}]
            )


@pytest.mark.locked
def test_a_denial_of_describe_configs_hides_the_settings(both):
    topic, alice = both.topic().Name, f"User:{USER[0]}"
    things = [(topic, TOPIC), ("kafka-cluster", CLUSTER)]
    grants = [acl(alice, name, ALL, kind) for name, kind in things]
    denials = [denial(alice, name, DESCRIBE_CONFIGS, kind) for name, kind in things]
    asked = [{"ResourceType": 2, "ResourceName": topic}, {"ResourceType": 4, "ResourceName": "1"}]
    with granted(both, *grants, *denials):
        answer = both.connect(login=USER).send("DescribeConfigs", 4, Resources=asked)
        assert errors(answer) == {"TOPIC_AUTHORIZATION_FAILED", "CLUSTER_AUTHORIZATION_FAILED"}


@pytest.mark.locked
def test_a_denial_of_describe_hides_a_topic_that_the_user_may_read(both):
    topic, alice = both.topic().Name, f"User:{USER[0]}"
    with granted(both, acl(alice, topic, READ), denial(alice, topic, DESCRIBE)):
        answer = both.connect(login=USER).send("Metadata", 12, Topics=[{"Name": topic}])
        assert errors(answer) == {"TOPIC_AUTHORIZATION_FAILED"}


@pytest.mark.locked
def test_the_right_to_create_any_topic_is_not_narrowed_by_a_denial_on_one(both):
    alice, user = f"User:{USER[0]}", both.connect(login=USER)
    on_cluster = (alice, "kafka-cluster", CREATE, CLUSTER)
    for acls, is_allowed in (
        ([acl(*on_cluster), denial(alice, "*", CREATE)], True),
        ([denial(*on_cluster), acl(alice, "*", CREATE)], True),
        ([denial(*on_cluster), acl(alice, "kafka-cluster", ALL, CLUSTER)], False),
        ([acl(alice, "*", CREATE), denial(alice, "topic-", CREATE, TOPIC, PREFIXED)], False),
    ):
        with granted(both, *acls):
            new = [{"Name": both.name(), "NumPartitions": 1, "ReplicationFactor": 1}]
            assert (
                succeeds(user.send("CreateTopics", 4, Topics=new, TimeoutMs=30_000)) == is_allowed
            )


@pytest.mark.locked
def test_a_denial_for_everybody_spares_the_super_user(both):
    topic = both.topic().Name
    with granted(both, denial("User:*", topic, ALL)):
        assert succeeds(both.send("Metadata", 12, Topics=[{"Name": topic}]))
