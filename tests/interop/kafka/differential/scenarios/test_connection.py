"""ApiVersions, and requests that cannot be understood."""

import struct

from differential.accepted import FEWER_APIS
from differential.side import CLOSED
from differential.wire import api_name

SOFTWARE = {"ClientSoftwareName": "differential", "ClientSoftwareVersion": "1.0"}
# The later versions of AddPartitionsToTxn, whose key is 24, are for Kafka's brokers.
LACKING = r"(ApiKeys|Features)\[[^]]*\]: .* != absent|ApiKeys\[24\]\.MaxVersion"


def test_versions_and_features_are_listed(both):
    with both.differing(FEWER_APIS, LACKING):
        for version in both.versions("ApiVersions"):
            assert both.send("ApiVersions", version, **SOFTWARE).ErrorCode == "NONE"


def test_software_with_an_illegal_name_is_refused(both):
    for version in both.versions("ApiVersions")[3:]:
        for name in ("", "-a", "a.", "a b", "a_b", "é"):
            for field in SOFTWARE:
                answer = both.send("ApiVersions", version, **SOFTWARE | {field: name})
                assert answer.ErrorCode == "INVALID_REQUEST"


def test_a_client_that_has_reached_another_node_than_it_meant_to_is_told(both):
    cluster = both.send("Metadata", 12, Topics=[]).ClusterId
    with both.differing(FEWER_APIS, LACKING):
        for cluster_id in (cluster, "another", "", None):
            for node in (1, 2, -1, -2):
                both.send("ApiVersions", 5, ClusterId=cluster_id, NodeId=node, **SOFTWARE)


def test_a_client_that_is_too_new_is_told_which_versions_to_ask_with(both):
    connection = both.connect()
    for version in (both.versions("ApiVersions").stop, 1000):
        assert (
            connection.send("ApiVersions", version, **SOFTWARE).ErrorCode == "UNSUPPORTED_VERSION"
        )
    assert connection.send("Metadata", 12, Topics=[]).Topics == []


def test_an_unknown_api_or_version_closes_the_connection(both):
    for key, version in [(999, 0), (-1, 0), (3, 99), (3, -1), (1, 3), (4, 0)]:
        start = struct.pack(">hh", key, version)
        assert both.connect().start("Metadata", 1, lambda it, s=start: s + it[4:])() == CLOSED


def test_a_request_that_is_cut_short_closes_the_connection(both):
    for key, versions in both.brokers.listed.items():
        for version in versions:
            assert both.connect().start(api_name(key), version, lambda it: it[:-1])() == CLOSED


def test_a_length_that_lies_closes_the_connection(both):
    for topics in (b"\x7f\xff\xff\xff", b"\0\0\0\x01\x7f\xffa", b"\0\0\0\x02\0\x01a"):
        assert both.connect().start("Metadata", 1, lambda it, t=topics: it[:-4] + t)() == CLOSED
    for version in both.versions("Metadata")[:10]:
        assert both.connect().send("Metadata", version, Topics=[{"Name": None}]) == CLOSED
    assert both.connect().start("Metadata", 1, lambda _: b"")() == CLOSED


def test_what_a_later_client_may_add_is_passed_over(both):
    connection, tagged = both.connect(), b"\x01\x63\x02ab"
    header_bytes = 10 + len("differential")
    for spoil in (
        lambda it: it + b"more",
        lambda it: it[:-1] + tagged,
        lambda it: it[:header_bytes] + tagged + it[header_bytes + 1 :],
        lambda it: it.replace(b"differ", b"diff\xe9r"),
    ):
        assert connection.start("Metadata", 12, spoil, Topics=[])().Topics == []
    assert both.connect(client_id=None).send("Metadata", 12, Topics=[]).Topics == []


def test_requests_that_are_sent_together_are_answered_in_order(both):
    connection = both.connect()
    answers = [connection.start("Metadata", 12, Topics=[{"Name": f"{n} "}]) for n in range(20)]
    assert [answer().Topics[0].Name for answer in answers] == [f"{n} " for n in range(20)]
