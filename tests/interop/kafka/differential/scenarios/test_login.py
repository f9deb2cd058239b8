"""SaslHandshake and SaslAuthenticate."""

import uuid

import pytest

from differential.accepted import FEWER_APIS, STRANGERS_LEARN_NOTHING
from differential.brokers import PASSWORD, USER
from differential.pair import SIDES, each
from differential.records import batch
from differential.side import CLOSED, Scram
from differential.wire import api_name, spec


def begin(both, bits=256):
    connection = both.connect(login=False)
    assert connection.send("SaslHandshake", 1, Mechanism=f"SCRAM-SHA-{bits}").ErrorCode == "NONE"
    return connection


def is_let_in(connection):
    return connection.send("Metadata", 12, Topics=[]) != CLOSED


def log_in(both, version, password, bits=256):
    connection, scram = begin(both, bits), Scram(USER[0], password, f"sha{bits}")
    challenge = connection.send("SaslAuthenticate", version, AuthBytes=scram.first())
    connection.send("SaslAuthenticate", version, AuthBytes=each(scram.final, challenge.AuthBytes))
    return connection


@pytest.mark.locked
def test_only_the_right_password_lets_a_client_in(both):
    for version in both.versions("SaslAuthenticate"):
        assert not is_let_in(log_in(both, version, "wrong"))
        assert is_let_in(log_in(both, version, PASSWORD))
        assert is_let_in(log_in(both, version, PASSWORD, bits=512))


@pytest.mark.locked
def test_the_first_handshake_is_followed_by_bare_messages(both):
    connection = both.connect(login=False)
    connection.send("SaslHandshake", 0, Mechanism="SCRAM-SHA-256")
    for side in SIDES:
        socket, scram = connection.sockets[side], Scram(*USER)
        socket.write_frame(scram.first())
        socket.write_frame(scram.final(socket.read_frame()))
        assert socket.read_frame().startswith(b"v=")
    assert is_let_in(connection)


@pytest.mark.locked
def test_a_mechanism_that_is_not_offered_is_refused(both):
    for version in both.versions("SaslHandshake"):
        for mechanism in ("PLAIN", "", "scram-sha-256"):
            connection = both.connect(login=False)
            connection.send("SaslHandshake", version, Mechanism=mechanism)
            connection.send("SaslHandshake", version, Mechanism="SCRAM-SHA-256")


@pytest.mark.locked
def test_a_message_that_is_not_scram_is_refused(both):
    for message in (b"", b"hello", b"n,a=admin,n=alice,r=abc", b"\xff"):
        connection = begin(both)
        connection.send("SaslAuthenticate", 2, AuthBytes=message)
        assert not is_let_in(connection)


@pytest.mark.locked
def test_a_stranger_learns_nothing(both):
    with both.differing(STRANGERS_LEARN_NOTHING, r"\.(ErrorCode: .* != 'NONE'|AuthBytes)"):
        begin(both).send("SaslAuthenticate", 2, AuthBytes=Scram("nobody", PASSWORD).first())


def filled(fields):
    """A message that names one of everything."""

    def value(field, kind):
        if kind.startswith("[]"):
            return [value(field, kind[2:])]
        if field.fields:
            return filled(field.fields)
        others = {"uuid": uuid.UUID(int=7), "bytes": b"", "records": batch("a"), "bool": False}
        return ({"string": field.name, "int8": 3} | others).get(kind, 1)

    return {field.name: value(field, field.type) for field in fields if field.tag is None}


@pytest.mark.locked
def test_any_request_in_the_middle_of_a_login_is_refused_and_ends_the_connection(both):
    # Kafka delays each refusal, so all are sent before any is awaited.
    interrupted = []
    for api in {api_name(key) for key in both.brokers.listed} - {"SaslAuthenticate"}:
        for version in both.versions(api):
            connection, fields = begin(both), filled(spec(f"{api}Request").fields)
            interrupted.append((connection, connection.start(api, version, **fields)))
    for connection, answer in interrupted:
        assert answer() != CLOSED
        assert not is_let_in(connection)
    connection = begin(both)
    connection.send("SaslAuthenticate", 2, AuthBytes=Scram(*USER).first())
    assert connection.send("Metadata", 13, Topics=None).ErrorCode == "ILLEGAL_SASL_STATE"
    begin(both).send("Produce", 9, **filled(spec("ProduceRequest").fields) | {"Acks": 0})


@pytest.mark.locked
def test_the_versions_are_told_once_before_a_login(both):
    software = {"ClientSoftwareName": "differential", "ClientSoftwareVersion": "1.0"}
    connection = both.connect(login=False)
    assert connection.send("ApiVersions", 1000).ErrorCode == "UNSUPPORTED_VERSION"
    assert connection.send("ApiVersions", 3).ErrorCode == "INVALID_REQUEST"
    with both.differing(FEWER_APIS, r": .* != absent|ApiKeys\[24\]\.MaxVersion"):
        assert connection.send("ApiVersions", 3, **software).ErrorCode == "NONE"
        both.connect(login=False).send("ApiVersions", 5, ClusterId="other", NodeId=1, **software)
    both.connect(login=False).send("ApiVersions", 5, NodeId=1, **software)
    assert connection.send("ApiVersions", 3, **software) == CLOSED


@pytest.mark.locked
def test_steps_out_of_turn_are_refused(both):
    assert not is_let_in(both.connect(login=False))
    assert both.connect(login=False).send("SaslAuthenticate", 2, AuthBytes=b"hello") == CLOSED
    connection = begin(both)
    connection.send("SaslHandshake", 1, Mechanism="SCRAM-SHA-256")
    assert not is_let_in(connection)


@pytest.mark.locked
def test_a_second_login_is_refused_and_leaves_the_first(both):
    connection = both.connect(login=USER)
    connection.send("SaslHandshake", 1, Mechanism="SCRAM-SHA-256")
    connection.send("SaslAuthenticate", 2, AuthBytes=Scram(*USER).first())
    assert is_let_in(connection)


def test_a_cluster_without_logins_refuses_one(both):
    connection = both.connect()
    for version in both.versions("SaslHandshake"):
        connection.send("SaslHandshake", version, Mechanism="SCRAM-SHA-256")
    for version in both.versions("SaslAuthenticate"):
        connection.send("SaslAuthenticate", version, AuthBytes=b"hello")
    assert is_let_in(connection)
