"""SaslHandshake and SaslAuthenticate."""

import pytest

from differential.brokers import PASSWORD, USER
from differential.pair import SIDES, each
from differential.side import CLOSED, Scram


def begin(both, bits=256):
    connection = both.connect(login=False)
    assert connection.send("SaslHandshake", 1, Mechanism=f"SCRAM-SHA-{bits}").ErrorCode == "NONE"
    return connection


def is_let_in(connection):
    return connection.send("Metadata", 12, Topics=[]) != CLOSED


@pytest.mark.locked
@pytest.mark.parametrize("password", [PASSWORD, "wrong"])
def test_only_the_right_password_lets_a_client_in(both, password):
    for version in both.versions("SaslAuthenticate"):
        for bits in (256, 512):
            connection, scram = begin(both, bits), Scram(USER[0], password, f"sha{bits}")
            challenge = connection.send("SaslAuthenticate", version, AuthBytes=scram.first())
            proof = each(scram.final, challenge.AuthBytes)
            connection.send("SaslAuthenticate", version, AuthBytes=proof)
            assert is_let_in(connection) == (password == PASSWORD)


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
        for mechanism in ("PLAIN", "GSSAPI", "", "scram-sha-256"):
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
def test_an_unknown_user_is_refused(both):
    connection, scram = begin(both), Scram("nobody", PASSWORD)
    connection.send("SaslAuthenticate", 2, AuthBytes=scram.first())


@pytest.mark.locked
def test_steps_out_of_turn_are_refused(both):
    assert not is_let_in(both.connect(login=False))
    assert not is_let_in(begin(both))
    both.connect(login=False).send("SaslAuthenticate", 2, AuthBytes=b"hello")
    begin(both).send("SaslHandshake", 1, Mechanism="SCRAM-SHA-256")
    connection = both.connect()
    connection.send("SaslAuthenticate", 2, AuthBytes=b"hello")
    assert is_let_in(connection)


@pytest.mark.locked
def test_a_client_logs_in_again_on_the_same_connection(both):
    connection, scram = both.connect(login=USER), Scram(*USER)
    connection.send("SaslHandshake", 1, Mechanism="SCRAM-SHA-256")
    challenge = connection.send("SaslAuthenticate", 2, AuthBytes=scram.first())
    connection.send("SaslAuthenticate", 2, AuthBytes=each(scram.final, challenge.AuthBytes))
    assert is_let_in(connection)


def test_a_cluster_without_logins_refuses_one(both):
    connection = both.connect()
    for version in both.versions("SaslHandshake"):
        connection.send("SaslHandshake", version, Mechanism="SCRAM-SHA-256")
    for version in both.versions("SaslAuthenticate"):
        connection.send("SaslAuthenticate", version, AuthBytes=b"hello")
    assert is_let_in(connection)
