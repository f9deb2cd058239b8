"""The comparer notices what it should."""

import copy
import uuid

import pytest

from differential.accepted import Accepted
from differential.both import Both, Tally
from differential.compare import Comparer
from differential.pair import Pair
from differential.records import AN_HOUR_AGO, batch, read_batches
from differential.wire import NIL, Message

ADDRESSES = Pair({1: "k:1", 2: "k:2"}, {1: "m:1", 2: "m:2"})


def answer(host: str, leader: int, epoch: int) -> Message:
    partitions = [
        Message(
            ErrorCode="NONE",
            PartitionIndex=index,
            LeaderId=leader,
            LeaderEpoch=epoch,
            IsrNodes=[leader, 3 - leader],
            Records=read_batches(batch("a", "b", PartitionLeaderEpoch=epoch)),
        )
        for index in (leader - 1, 2 - leader)
    ]
    return Message(
        ErrorMessage=host,
        Brokers=[Message(NodeId=leader, Host=host, Port=leader)],
        Topics=[Message(Name="t", TopicId=uuid.uuid4(), Partitions=partitions)],
    )


def partition(message: Message) -> Message:
    return message.Topics[0].Partitions[0]


PLANTED = {
    "ErrorCode": lambda it: partition(it).update(ErrorCode="NOT_LEADER_OR_FOLLOWER"),
    "LeaderId": lambda it: partition(it).update(LeaderId=-1),
    "LeaderEpoch": lambda it: partition(it).update(LeaderEpoch=9),
    "IsrNodes": lambda it: partition(it).IsrNodes.pop(),
    "Partitions[0]": lambda it: it.Topics[0].Partitions.pop(),
    "TopicId": lambda it: it.Topics[0].update(TopicId=uuid.uuid4()),
    "[t].TopicId": lambda it: it.Topics[0].update(TopicId=NIL),
    "Address": lambda it: it.Brokers[0].update(Port=1),
    "Records[1].Value": lambda it: partition(it).Records[0].Records[1].update(Value=b"c"),
    "MaxTimestamp": lambda it: partition(it).Records[0].update(MaxTimestamp=AN_HOUR_AGO + 1),
}


@pytest.mark.parametrize("place", PLANTED)
def test_a_planted_difference_is_the_only_one_found(place):
    comparer, kafka, millrace = Comparer(ADDRESSES), answer("k", 1, 0), answer("m", 2, 5)
    assert comparer.compare("Api", {}, kafka, millrace)[1] == []
    changed = copy.deepcopy(millrace)
    PLANTED[place](changed)
    (found,) = comparer.compare("Api", {}, kafka, changed)[1]
    assert found.path.endswith(place)


def test_an_epoch_that_falls_while_kafkas_rises_is_found():
    comparer = Comparer(ADDRESSES)

    def differs(kafka: int, millrace: int) -> bool:
        answers = Message(MemberEpoch=kafka), Message(MemberEpoch=millrace)
        return bool(comparer.compare("Api", {"GroupId": "g"}, *answers)[1])

    assert [differs(1, 5), differs(2, 7), differs(3, 6), differs(0, 1)] == [
        False,
        False,
        True,
        True,
    ]


def test_real_brokers_that_are_asked_different_things_differ(both):
    scenario = Both(both.brokers, Tally())
    question = {"Topics": [{"Name": Pair(both.topic(1).Name, "?")}]}
    scenario.send("Metadata", 12, **question)
    assert len(scenario.differences) == 1
    entry = Accepted("planted", "to be found")
    with scenario.differing(entry, r"Metadata\.Topics"):
        scenario.send("Metadata", 12, **question)
    assert len(scenario.differences) == 1
    with scenario.differing(entry, r"Metadata\.Topics"):
        scenario.send("Metadata", 12, Topics=[])
    assert len(scenario.differences) == 2
    scenario.close()
