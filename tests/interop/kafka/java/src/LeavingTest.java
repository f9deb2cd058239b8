package millrace.interop;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.GroupProtocol;
import org.apache.kafka.common.GroupState;
import org.apache.kafka.common.TopicPartition;

/** Members that close, die or hang. */
class LeavingTest extends Scenario {
    @UnderBothProtocols
    void wakeupEndsTheWaitAndCloseHandsOverWithNoRepeat(GroupProtocol protocol) throws Exception {
        Topic topic = topic(2);
        Group group = group(protocol);
        List<Member> members = group.join(2, Map.of(), topic);
        group.awaitShares(1, 1);
        topic.send(numbers(0, 6));
        group.awaitValues(6);
        TopicPartition moving = members.get(0).owned().iterator().next();

        members.get(0).close();
        assertEquals(3, group.committed().get(moving));
        assertEquals(1, group.describe().members().size());

        group.awaitShares(2);
        topic.send(numbers(6, 12));
        assertEquals(numbers(0, 12), group.awaitValues(12));
    }

    @UnderBothProtocols
    void closeCommitsForAConsumerThatCommitsAutomatically(GroupProtocol protocol) throws Exception {
        Topic topic = topic(1);
        topic.send(numbers(0, 1));
        Group group = group(protocol);
        try (Consumer<byte[], byte[]> consumer =
                group.consumer(Map.of("enable.auto.commit", true, "auto.commit.interval.ms", 3_600_000))) {
            consumer.subscribe(List.of(topic.name));
            assertEquals(1, consumer.poll(Await.PATIENCE).count());
        }
        assertEquals(Map.of(topic.partition(0), 1L), group.committed());
        assertEquals(GroupState.EMPTY, group.describe().groupState());
    }

    @UnderBothProtocols
    void afterAKillOnlyWhatWasNotCommittedIsReadAgain(GroupProtocol protocol) throws Exception {
        Topic topic = topic(1);
        Group group = group(protocol);
        RemoteMember victim = memberThatReadTwoRecordsAndCommittedOne(group, protocol, topic);

        victim.kill();
        assertEquals(numbers(1, 4), group.join(topic).awaitValues(3));
    }

    @UnderBothProtocols
    void aHungConsumerLosesItsPartitionsAndItsLateCommitIsRefused(GroupProtocol protocol) throws Exception {
        Topic topic = topic(1);
        Group group = group(protocol);
        RemoteMember hung = memberThatReadTwoRecordsAndCommittedOne(group, protocol, topic);

        hung.signal("STOP");
        assertEquals(numbers(1, 4), group.join(topic).awaitValues(3));

        hung.signal("CONT");
        assertEquals("CommitFailedException", hung.commit());
        assertEquals(Map.of(topic.partition(0), 1L), group.committed());
        assertEquals("lost", hung.awaitRelease());
    }

    @UnderBothProtocols
    void aMemberIsToldOfARevocationAndCommitsBeforeThePartitionMoves(GroupProtocol protocol) throws Exception {
        Topic topic = topic(2);
        Group group = group(protocol);
        Member first = group.join(topic);
        topic.send(numbers(0, 6));
        first.awaitValues(6);

        Member second = group.join(topic);
        group.awaitShares(1, 1);
        assertEquals(3, group.committed().get(second.owned().iterator().next()));
        assertTrue(first.changes().get(1).startsWith("revoked"), first.changes().toString());
        assertEquals(List.of("assigned 1"), second.changes());

        topic.send(numbers(6, 12));
        assertEquals(numbers(0, 12), group.awaitValues(12));
    }

    private RemoteMember memberThatReadTwoRecordsAndCommittedOne(Group group, GroupProtocol protocol, Topic topic)
            throws Exception {
        topic.send(numbers(0, 4));
        RemoteMember member = new RemoteMember(group, protocol, topic);
        atEnd(member::kill);
        assertEquals(List.of("00000", "committed", "00001"), List.of(member.read(), member.commit(), member.read()));
        return member;
    }
}
