"""DescribeUserScramCredentials, AlterUserScramCredentials and DescribeClientQuotas."""

import hashlib

import pytest

from differential.accepted import UNUSABLE_ENTRIES
from differential.both import unique
from differential.brokers import PASSWORD, USER
from differential.side import errors, succeeds

SHA_256, SHA_512 = 1, 2
EXACT, DEFAULT, SPECIFIED = range(3)


def removal(name, mechanism=SHA_256):
    return {"Name": name, "Mechanism": mechanism}


def credential(name, mechanism=SHA_256, iterations=4096, password=PASSWORD):
    salt, hash = unique("salt").encode(), "sha512" if mechanism == SHA_512 else "sha256"
    salted = hashlib.pbkdf2_hmac(hash, password.encode(), salt, iterations)
    return removal(name, mechanism) | {
        "Iterations": iterations,
        "Salt": salt,
        "SaltedPassword": salted,
    }


def alter(connection, upsertions=(), deletions=()):
    changes = {"Upsertions": list(upsertions), "Deletions": list(deletions)}
    return connection.send("AlterUserScramCredentials", 0, **changes)


def describe(connection, *names, until=None):
    users = [{"Name": name} for name in names]
    return connection.send("DescribeUserScramCredentials", 0, until=until, Users=users)


def await_iterations(both, name, *counts):
    """Kafka answers a change before its brokers have acted on it."""

    def has_them(answer):
        return sorted(it.Iterations for it in answer.Results[0].CredentialInfos) == list(counts)

    return describe(both, name, until=has_them)


@pytest.mark.locked
def test_a_user_gets_and_loses_one_mechanism_at_a_time(both):
    name = unique("user")
    assert succeeds(alter(both, [credential(name)]))
    await_iterations(both, name, 4096)
    assert succeeds(both.connect(login=(name, PASSWORD)).send("Metadata", 12, Topics=[]))

    assert succeeds(alter(both, [credential(name, SHA_512, 16384)]))
    assert succeeds(alter(both, [credential(name, SHA_256, 5000, "another")]))
    await_iterations(both, name, 5000, 16384)
    assert succeeds(both.connect(login=(name, "another")).send("Metadata", 12, Topics=[]))

    for mechanism, left in ((SHA_256, [16384]), (SHA_512, [])):
        assert succeeds(alter(both, deletions=[removal(name, mechanism)]))
        await_iterations(both, name, *left)
        assert errors(alter(both, deletions=[removal(name, mechanism)])) == {"RESOURCE_NOT_FOUND"}


def test_each_user_of_a_request_is_changed_or_refused(both):
    names = [unique("user") for _ in range(8)]
    assert succeeds(alter(both, [credential(names[0])]))
    upsertions = [
        credential(names[0], SHA_512),
        credential(names[1]),
        *[credential(names[2], SHA_256), credential(names[2], SHA_512)],
        *[credential(names[3], iterations=4095), credential(names[3])],
        credential(names[4], iterations=16385),
        credential(names[5]) | {"Iterations": -1},
        credential(names[6], mechanism=3),
        credential(""),
    ]
    alter(both, upsertions, [removal(names[0]), removal(names[7], 0), removal("no such name")])
    await_iterations(both, names[1], 4096)
    describe(both, *names, "")
    assert errors(describe(both, names[0], names[1], names[0])) == {"DUPLICATE_RESOURCE"}
    assert succeeds(alter(both))
    for side in both.sides.values():
        for users in (None, []):
            listed = side.ask(1, "DescribeUserScramCredentials", 0, Users=users).Results
            assert {it.User for it in listed} & set(names) == set(names[:2])
    assert succeeds(alter(both, deletions=map(removal, names[:2])))


def test_a_credential_that_nobody_could_log_in_with_is_refused(both):
    with both.differing(UNUSABLE_ENTRIES, "'NONE' != 'UNACCEPTABLE_CREDENTIAL'"):
        alter(both, [credential(unique("a b"))])
    with both.differing(UNUSABLE_ENTRIES, "'NONE' != 'UNACCEPTABLE_CREDENTIAL'"):
        alter(both, [credential(unique("user")) | {"SaltedPassword": b"short"}])


@pytest.mark.locked
def test_a_user_without_rights_sees_and_changes_no_user_and_no_quota(both):
    user = both.connect(login=USER)
    for answer in (
        alter(user, [credential(USER[0]), credential("")], [removal("a"), removal("a")]),
        describe(user, USER[0], "nobody"),
        describe(user),
        user.send("DescribeClientQuotas", 1),
    ):
        assert errors(answer) == {"CLUSTER_AUTHORIZATION_FAILED"}


def test_no_filter_finds_a_quota(both):
    filters = [
        [],
        [("user", EXACT, "alice"), ("client-id", DEFAULT, None)],
        [("ip", SPECIFIED, None)],
        [("", SPECIFIED, None)],
        [("group", SPECIFIED, None)],
        [("user", EXACT, None)],
        [("user", DEFAULT, "alice")],
        [("user", 3, None)],
        [("user", SPECIFIED, None)] * 2,
        [("user", SPECIFIED, None), ("ip", SPECIFIED, None)],
    ]
    for version in both.versions("DescribeClientQuotas"):
        for parts in filters:
            components = [{"EntityType": a, "MatchType": b, "Match": c} for a, b, c in parts]
            assert not both.send("DescribeClientQuotas", version, Components=components).Entries
