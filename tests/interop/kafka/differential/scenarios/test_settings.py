"""DescribeConfigs, AlterConfigs and IncrementalAlterConfigs."""

import itertools

import pytest

from differential.accepted import FIXED_NODE_SETTINGS, OLDER_SETTINGS
from differential.brokers import USER
from differential.pair import KAFKA, MILLRACE, half
from differential.side import errors, succeeds

TOPIC, BROKER = 2, 4
SET, DELETE, APPEND, SUBTRACT = range(4)
GIVEN_FOR_TOPIC = 1
NUMBERS = ["-3", "-2", "-1", "0", "1", "17", "23", "1048576", "2147483647", "2147483648"]
# What to try for each type of setting.
VALUES = {
    1: ["true", "FALSE", "1", ""],
    2: ["lz4", " zstd ", "uncompressed", "LZ4", "none", "LogAppendTime", "createtime", ""],
    3: [*NUMBERS, "1MiB", ""],
    5: [*NUMBERS, " +5 ", "9223372036854775807", "9223372036854775808", "1.5", "7d"],
    6: ["0", "0.25", "1", "1.01", "-0.1", "half"],
    7: [
        "",
        "compact",
        "delete, compact",
        "compact,compact",
        "compact,",
        "*",
        "0:1,1:2",
        "0",
        "*,0:1",
    ],
}
MARKS = itertools.count(1)


def resource(name, kind=TOPIC, **fields):
    return {"ResourceType": kind, "ResourceName": name} | fields


def changes(name, *changed):
    configs = [{"Name": key, "ConfigOperation": how, "Value": it} for key, how, it in changed]
    return resource(name, Configs=configs)


def replacement(name, *settings):
    return resource(name, Configs=[{"Name": key, "Value": value} for key, value in settings])


def alter(both, *resources, version=1, **fields):
    return both.send("IncrementalAlterConfigs", version, Resources=list(resources), **fields)


def given(both, topic):
    """Compares a topic's settings once every earlier change shows, and returns those given."""
    mark = str(next(MARKS))
    assert succeeds(alter(both, changes(topic, ("flush.ms", SET, mark))))

    def is_marked(answer):
        return any((it.Name, it.Value) == ("flush.ms", mark) for it in answer.Results[0].Configs)

    asked = [resource(topic, ConfigurationKeys=None)]
    answer = both.send("DescribeConfigs", 4, until=is_marked, Resources=asked, IncludeSynonyms=True)
    configs = half(answer, KAFKA).Results[0].Configs
    own = (it for it in configs if it.ConfigSource == GIVEN_FOR_TOPIC and it.Name != "flush.ms")
    return {it.Name: it.Value for it in own}


def test_a_topic_shows_every_setting_with_its_source_type_and_synonyms(both):
    topic = both.topic(configs={"retention.ms": 3_600_000, "cleanup.policy": "delete,compact"}).Name
    for version, synonyms in itertools.product(both.versions("DescribeConfigs"), (False, True)):
        for keys in (None, [], ["retention.ms", "segment.bytes", "colour"]):
            asked = [resource(topic, ConfigurationKeys=keys)] * 2
            answer = both.send(
                "DescribeConfigs", version, Resources=asked, IncludeSynonyms=synonyms
            )
            assert succeeds(answer)


def test_describing_what_does_not_exist_is_refused(both):
    topic = resource(both.topic().Name)
    for version in both.versions("DescribeConfigs"):
        for asked in (
            [resource(both.name()), resource("a b"), resource(""), topic],
            [resource("2", BROKER), resource("one", BROKER)],
            [topic, resource("x", 3)],
        ):
            assert errors(both.send("DescribeConfigs", version, Resources=asked))


def test_each_setting_takes_the_values_that_kafka_takes(both):
    topic = both.topic().Name
    asked = [resource(topic, ConfigurationKeys=None)]
    settings = both.kafka.ask(1, "DescribeConfigs", 4, succeeds, Resources=asked).Results[0].Configs
    assert len(settings) > 30
    for setting in settings:
        for value in VALUES[setting.ConfigType]:
            change = changes(topic, (setting.Name, SET, value))
            if setting.Name == "segment.bytes" and value in ("17", "23"):
                with both.differing(OLDER_SETTINGS, "'INVALID_CONFIG' != 'NONE'"):
                    alter(both, change, ValidateOnly=True)
            else:
                alter(both, change, ValidateOnly=True)
    assert given(both, topic) == {}


def test_the_settings_of_kafka_3_are_taken(both):
    topic = both.topic().Name
    for name, value in {
        "message.downconversion.enable": "false",
        "message.format.version": "2.8-IV1",
        "message.timestamp.difference.max.ms": "1000",
    }.items():
        with both.differing(OLDER_SETTINGS, "'INVALID_CONFIG' != 'NONE'"):
            alter(both, changes(topic, (name, SET, value)))
        asked = [resource(topic, ConfigurationKeys=[name])]
        (shown,) = both.millrace.ask(1, "DescribeConfigs", 4, Resources=asked).Results[0].Configs
        assert shown.Value == value


def test_a_bad_alteration_changes_nothing(both):
    topic = both.topic(configs={"max.compaction.lag.ms": 5000}).Name
    good = ("retention.ms", SET, "9000000")
    for version in both.versions("IncrementalAlterConfigs"):
        for resources in (
            [changes(topic, good), changes(topic, good)],
            [changes(topic, good, good)],
            [changes(topic, good, ("segment.ms", SET, None))],
            [changes(topic, good, ("colour", SET, "red"))],
            [changes(topic, good, ("Segment.MS", SET, "1"))],
            [changes(topic, good, ("segment.ms", APPEND, "1"))],
            [changes(topic, good, ("colour", SUBTRACT, "red"))],
            [changes(topic, good, ("cleanup.policy", APPEND, "shred"))],
            [changes(topic, good, ("min.compaction.lag.ms", SET, "5001"))],
            [changes(both.name(), good), changes(both.name(), ("colour", SET, "red"))],
            [changes("a b", good), changes("", good), changes(topic, good) | {"ResourceType": 3}],
        ):
            answer = alter(both, *resources, version=version)
            assert "NONE" not in [it.ErrorCode for it in answer.Responses]
    assert given(both, topic) == {"max.compaction.lag.ms": "5000"}


def test_resetting_a_setting_that_was_never_given_does_nothing(both):
    topic = both.topic().Name
    resets = [("colour", DELETE, None), ("errors.deadletterqueue.group.enable", DELETE, None)]
    for version in both.versions("IncrementalAlterConfigs"):
        change = changes(topic, ("retention.ms", SET, str(version + 1)), *resets)
        assert succeeds(alter(both, change, version=version))
        assert given(both, topic) == {"retention.ms": str(version + 1)}


def test_the_older_request_replaces_every_setting(both):
    good = ("segment.ms", "9000")
    for version in both.versions("AlterConfigs"):
        topic = both.topic(configs={"retention.ms": 9000}).Name
        for bad in (good, ("retention.ms", None), ("colour", "red"), ("retention.ms", "-2")):
            asked = [replacement(topic, good, bad), replacement(both.name(), good)]
            assert errors(both.send("AlterConfigs", version, Resources=asked))
        asked = [replacement(topic, good)]
        both.send("AlterConfigs", version, Resources=asked, ValidateOnly=True)
        assert given(both, topic) == {"retention.ms": "9000"}
        both.send("AlterConfigs", version, Resources=asked)
        assert given(both, topic) == dict([good])


def test_a_sequence_of_alterations(both, rng):
    topic = both.topic().Name
    choices = {
        "cleanup.policy": ["compact", "delete", "delete,compact", "", "shred"],
        "leader.replication.throttled.replicas": ["0:1", "0:2,0:3", "*", ""],
        "min.compaction.lag.ms": ["0", " +10", "1000"],
        "max.compaction.lag.ms": ["5", "100", "0"],
        "min.cleanable.dirty.ratio": ["1", "0.25"],
        "preallocate": ["TRUE", "false"],
        "colour": ["red"],
    }
    for _ in range(25):
        names = rng.sample(sorted(choices), rng.randint(1, 2))
        settings = [(name, rng.choice(choices[name])) for name in names]
        if rng.random() < 0.2:
            both.send("AlterConfigs", rng.randrange(3), Resources=[replacement(topic, *settings)])
        else:
            operations = [SET, SET, SET, DELETE, APPEND, SUBTRACT]
            changed = [(name, rng.choice(operations), value) for name, value in settings]
            alter(both, changes(topic, *changed), ValidateOnly=rng.random() < 0.1)
        given(both, topic)


def test_a_node_shows_the_settings_that_tools_read(both):
    asked = [resource("2", BROKER, ConfigurationKeys=None)]
    kafka, millrace = (
        {
            it.Name: it
            for it in side.ask(2, "DescribeConfigs", 4, Resources=asked).Results[0].Configs
        }
        for side in (both.kafka, both.millrace)
    )
    assert {name: it.ConfigType for name, it in millrace.items()} == {
        name: kafka[name].ConfigType for name in millrace
    }
    for name in (
        *["auto.create.topics.enable", "broker.id", "broker.rack", "compression.type"],
        *["default.replication.factor", "delete.topic.enable", "log.cleanup.policy"],
        *["log.message.timestamp.type", "log.retention.bytes", "log.retention.hours"],
        *["min.insync.replicas", "node.id", "num.partitions", "offsets.topic.replication.factor"],
    ):
        assert millrace[name].Value == kafka[name].Value, name
    assert millrace["advertised.listeners"].Value == f"PLAINTEXT://{both.millrace.addresses[2]}"
    assert millrace["message.max.bytes"].Value == str(3 << 20)

    change = changes("2", ("log.retention.ms", SET, "9000")) | {"ResourceType": BROKER}
    with both.differing(FIXED_NODE_SETTINGS, "'NONE' != 'INVALID_REQUEST'"):
        both.send("IncrementalAlterConfigs", 1, to=2, Resources=[change], ValidateOnly=True)


@pytest.mark.locked
def test_a_user_without_rights_learns_and_changes_nothing(both):
    names, user = [both.topic().Name, both.name(), "a b"], both.connect(login=USER)
    described = [*map(resource, names), resource("1", BROKER), resource("", BROKER)]
    answer = user.send("DescribeConfigs", 4, Resources=described)
    denials = {"TOPIC_AUTHORIZATION_FAILED", "CLUSTER_AUTHORIZATION_FAILED"}
    assert {it.ErrorCode for it in half(answer, MILLRACE).Results} == denials
    changed = [changes(name, ("colour", SET, "red")) for name in names]
    user.send("IncrementalAlterConfigs", 1, Resources=changed)
    user.send("AlterConfigs", 2, Resources=[replacement(name) for name in names])
