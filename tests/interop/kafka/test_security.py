"""Kafka's clients, `kafka-acls` and `kafka-configs` over SASL_SSL."""

import json
import socket
import ssl

import pytest
from harness.clients import unique
from harness.jvm import tool, write_properties
from harness.millrace import INSIDE
from harness.ports import PEER
from harness.process import output_of
from harness.waiting import PATIENCE_SECONDS, await_equal, await_true

pytestmark = [pytest.mark.layout("locked"), pytest.mark.millrace_only]

MECHANISMS = ["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"]


@pytest.fixture
def user(cluster):
    name = unique("user")
    cluster.cli("user", "create", name, stdin=cluster.PASSWORD)
    return name


@pytest.fixture
def java(cluster, tmp_path):
    """The command line of one of Kafka's tools, logged in."""

    def java(name: str, user: str, mechanism: str, more: dict | None = None) -> list[object]:
        module = "plain.PlainLoginModule" if mechanism == "PLAIN" else "scram.ScramLoginModule"
        login = f'required username="{user}" password="{cluster.PASSWORD}";'
        settings = {
            "security.protocol": "SASL_SSL",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": cluster.ca,
            "sasl.mechanism": mechanism,
            "sasl.jaas.config": f"org.apache.kafka.common.security.{module} {login}",
        }
        file = write_properties(tmp_path / unique("login"), settings | (more or {}))
        target = ["--bootstrap-server", cluster.bootstrap, "--command-config", file]
        return [*tool(tmp_path, name), *target]

    return java


def kcat(cluster, login: dict[str, str], *arguments: object) -> list[object]:
    settings = [part for key, value in login.items() for part in ("-X", f"{key}={value}")]
    return ["kcat", "-b", cluster.bootstrap, *settings, *arguments]


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_kcat_writes_and_reads_what_its_user_may_and_no_more(cluster, clients, user, mechanism):
    topic, other, group = clients.topic(), clients.topic(), unique("group")
    cluster.cli("acl", "grant", user, "read", "--topic", topic, "--group", group)
    cluster.cli("acl", "grant", user, "write", "--topic", topic)
    login = cluster.login_as(user, mechanism)
    output_of(*kcat(cluster, login, "-P", "-t", topic), stdin="hello\n")
    consume = ["-G", group, "-X", "auto.offset.reset=earliest", "-e", topic]
    assert output_of(*kcat(cluster, login, *consume)) == "hello\n"
    listing = json.loads(output_of(*kcat(cluster, login, "-L", "-J")))
    assert [each["topic"] for each in listing["topics"]] == [topic]
    with pytest.raises(AssertionError, match="Topic authorization failed"):
        output_of(*kcat(cluster, login, "-C", "-e", "-t", other))
    with pytest.raises(AssertionError, match="the user or the password is wrong"):
        output_of(*kcat(cluster, login | {"sasl.password": "a wrong guess"}, "-L", "-m", 1))


def test_the_peer_address_answers_only_a_caller_with_a_certificate(cluster):
    context = ssl.create_default_context(cafile=cluster.ca)

    def greet(proof: bytes = b"PROVE/2\n") -> bytes:
        host, port = cluster.address(1, PEER).split(":")
        plain = socket.create_connection((host, int(port)), PATIENCE_SECONDS)
        with context.wrap_socket(plain, server_hostname=host) as secure:
            secure.sendall(proof + bytes(32))
            return secure.recv(100)

    with pytest.raises((ssl.SSLError, ConnectionError)):
        greet()
    context.load_cert_chain(cluster.folder / "node-2.pem", cluster.folder / "node-2-key.pem")
    assert len(greet()) == 32
    # With logins, the proof by a certificate alone is not offered.
    assert greet(b"PROVE/1\n") == b""


def test_kafka_acls_adds_lists_and_removes(cluster, java, user):
    def acls(arguments: str) -> str:
        return output_of(*java("AclCommand", "admin", "PLAIN"), *arguments.split())

    def granted() -> set[str]:
        grants = json.loads(cluster.cli("acl", "list", user, "--json"))
        return {"{right} {resource} {name} {prefix}".format(**grant) for grant in grants}

    mine, prefixed = f"--allow-principal User:{user}", "--resource-pattern-type prefixed"
    acls(f"--add {mine} --producer --consumer --topic mail. --group mail- {prefixed}")
    on_topics = {f"{right} topic mail. True" for right in ("read", "write", "describe", "create")}
    assert granted() == on_topics | {"read group mail- True"}

    cluster.cli("acl", "grant", user, "administer", "--topic", "mail.send", "--topic", "pay")
    listed = acls("--list --topic mail.send --resource-pattern-type match")
    assert f"principal=User:{user}, host=*, operation=ALL, permissionType=ALLOW" in listed
    assert "name=mail., patternType=PREFIXED" in listed
    assert "name=pay" not in listed

    acls(f"--remove --force {mine} --producer --consumer --topic mail. --group mail- {prefixed}")
    left = {"administer topic mail.send False", "administer topic pay False"}
    assert granted() == left


def test_kafka_acls_denies_and_names_hosts(cluster, clients, java, user):
    def acls(arguments: str) -> str:
        return output_of(*java("AclCommand", "admin", "PLAIN"), *arguments.split())

    def write() -> None:
        output_of(*kcat(cluster, cluster.login_as(user, "PLAIN"), "-P", "-t", topic), stdin="a\n")

    topic = clients.topic()
    on_topic = f"--operation Write --topic {topic}"
    denial = f"--deny-principal User:{user} --deny-host 127.0.0.1 {on_topic}"
    acls(f"--add --allow-principal User:{user} --allow-host 127.0.0.0/8 {denial}")
    listed = acls(f"--list --topic {topic}")
    assert "host=127.0.0.1, operation=WRITE, permissionType=DENY" in listed
    assert "host=127.0.0.0/8, operation=WRITE, permissionType=ALLOW" in listed
    with pytest.raises(AssertionError, match="Topic authorization failed"):
        write()
    acls(f"--remove --force {denial}")
    write()


def test_kafka_configs_makes_describes_and_deletes_the_same_users(cluster, java, user):
    def configs(arguments: str) -> str:
        command = [*java("ConfigCommand", "admin", "PLAIN"), "--entity-type", "users"]
        return output_of(*command, *arguments.split(" ", 4))

    def log_in(mechanism: str) -> None:
        output_of(*kcat(cluster, cluster.login_as(name, mechanism), "-L", "-m", 2))

    def is_listed() -> bool:
        return {"name": name} in json.loads(cluster.cli("user", "list", "--json"))

    name = unique("made")
    alter = f"--entity-name {name} --alter"
    configs(f"{alter} --add-config SCRAM-SHA-512=[password={cluster.PASSWORD}]")
    assert is_listed()
    log_in("SCRAM-SHA-512")
    log_in("PLAIN")
    with pytest.raises(AssertionError, match="the user or the password is wrong"):
        log_in("SCRAM-SHA-256")
    described = configs("--describe")
    assert f"'{name}' are SCRAM-SHA-512=iterations=4096\n" in described
    assert f"'{user}' are SCRAM-SHA-256=iterations=8192, SCRAM-SHA-512=iterations=8192" in described

    configs(f"{alter} --delete-config SCRAM-SHA-512")
    assert not is_listed()
    assert name not in configs(f"--entity-name {name} --describe")


def test_a_client_without_a_login_does_what_anonymous_may_on_the_listener_for_it(cluster, clients):
    topic, other = clients.topic(partitions=3), clients.topic()
    cluster.cli("acl", "grant", "ANONYMOUS", "read,write", "--topic", topic)
    inside = ["kcat", "-b", cluster.address(1, INSIDE)]
    for partition in range(3):
        output_of(*inside, "-P", "-t", topic, "-p", partition, stdin="hello\n")
    assert output_of(*inside, "-C", "-e", "-t", topic) == "hello\n" * 3
    with pytest.raises(AssertionError, match="Topic authorization failed"):
        output_of(*inside, "-C", "-e", "-t", other)


def test_java_clients_see_no_error_as_certificates_change_and_stop_when_revoked(
    cluster, clients, java, user, spawn
):
    topic, group = clients.topic(partitions=3), unique("group")
    cluster.cli("acl", "grant", user, "read,write", "--topic", topic)
    cluster.cli("acl", "grant", user, "read", "--group", group)
    producer = spawn(
        "producer",
        *java("VerifiableProducer", user, "SCRAM-SHA-512"),
        *["--topic", topic, "--throughput", 500],
    )
    consumer = spawn(
        "consumer",
        *java("VerifiableConsumer", user, "SCRAM-SHA-256"),
        *["--topic", topic, "--group-id", group, "--verbose"],
    )

    def await_progress() -> None:
        goal = len(producer.events("producer_send_success")) + 200
        await_true("records to flow", lambda: len(consumer.events("record_data")) >= goal)

    def served() -> set[str]:
        addresses = [cluster.address(node).split(":") for node in cluster.nodes]
        return {ssl.get_server_certificate((host, int(port))) for host, port in addresses}

    await_progress()
    before = served()
    cluster.issue_certificates()
    await_equal("new certificates", set(), lambda: served() & before)
    await_progress()
    assert producer.events("producer_send_error") == []
    logs = producer.errors() + consumer.errors()
    assert [line for line in logs.splitlines() if " WARN " in line or " ERROR " in line] == []

    cluster.cli("acl", "revoke", user, "read,write", "--topic", topic)
    producer.await_output("TopicAuthorizationException")
    await_true("the consumer to fail", lambda: "TopicAuthorizationException" in consumer.errors())
