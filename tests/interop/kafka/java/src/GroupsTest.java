package millrace.interop;

import static java.util.stream.Collectors.toSet;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;

import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Stream;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.GroupProtocol;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.Arguments;
import org.junit.jupiter.params.provider.MethodSource;

/** How a group shares partitions and keeps offsets. */
class GroupsTest extends Scenario {
    static Stream<Arguments> shares() {
        return Stream.of(GroupProtocol.CLASSIC, GroupProtocol.CONSUMER)
                .flatMap(protocol -> Stream.of(
                        Arguments.of(protocol, 2, new Integer[] {1, 1}),
                        Arguments.of(protocol, 3, new Integer[] {3}),
                        Arguments.of(protocol, 1, new Integer[] {1, 0, 0}),
                        Arguments.of(protocol, 3, new Integer[] {1, 1, 1}),
                        Arguments.of(protocol, 4, new Integer[] {2, 1, 1})));
    }

    @ParameterizedTest(name = "{0}: {1} partitions as {2}")
    @MethodSource("shares")
    void consumersInOneGroupShareThePartitionsAndReadEachRecordOnce(
            GroupProtocol protocol, int partitions, Integer[] shares) throws Exception {
        Topic topic = topic(partitions);
        Group group = group(protocol);
        List<Member> members = group.join(shares.length, Map.of(), topic);
        group.awaitShares(shares);

        topic.send(numbers(0, 6));
        group.awaitValues(6);
        for (Member member : members) {
            List<Integer> sources = member.records().stream().map(ConsumerRecord::partition).distinct().toList();
            assertEquals(member.partitions(), sorted(sources));
        }
        group.closeMembers();
        assertEquals(numbers(0, 6), group.values());
    }

    @UnderBothProtocols
    void consumersInDifferentGroupsEachReadEverything(GroupProtocol protocol) throws Exception {
        Topic topic = topic(3);
        List<Member> members = List.of(group(protocol).join(topic), group(protocol).join(topic));
        topic.send(numbers(0, 6));
        for (Member member : members) {
            assertEquals(numbers(0, 6), sorted(member.awaitValues(6)));
        }
    }

    @UnderBothProtocols
    void aThirdConsumerOfTwoPartitionsStandsByAndTakesOver(GroupProtocol protocol) throws Exception {
        Topic topic = topic(2);
        Group group = group(protocol);
        List<Member> members = new ArrayList<>(group.join(3, Map.of(), topic));
        group.awaitShares(1, 1, 0);
        members.sort(Comparator.comparing(member -> member.partitions().size()));
        Member standby = members.get(0);

        members.get(2).close();
        group.awaitShares(1, 1);
        topic.send(numbers(0, 6));
        assertEquals(numbers(0, 6), group.awaitValues(6));
        assertEquals(3, standby.values().size());
    }

    @UnderBothProtocols
    void rangeGivesOneConsumerPartitionsZeroAndOneAndTheOtherTwo(GroupProtocol protocol) throws Exception {
        Map<String, ?> range = protocol == GroupProtocol.CLASSIC
                ? Map.of("partition.assignment.strategy", RangeAssignor.class.getName())
                : Map.of("group.remote.assignor", "range");
        Group group = group(protocol);
        List<Member> members = group.join(2, range, topic(3));
        group.awaitShares(2, 1);
        assertEquals(Set.of(List.of(0, 1), List.of(2)), members.stream().map(Member::partitions).collect(toSet()));
        assertEquals("range", group.describe().partitionAssignor());
    }

    @UnderBothProtocols
    void aConsumerStartsAfterWhatWasCommitted(GroupProtocol protocol) throws Exception {
        Topic topic = topic(1);
        Group group = group(protocol);
        topic.send(numbers(1, 3));
        group.read(topic, 2);
        topic.send(numbers(3, 7));
        assertEquals(numbers(3, 7), group.join(topic).awaitValues(4));
    }

    @UnderBothProtocols
    void eachGroupKeepsAnOffsetForEachPartitionOfEachTopic(GroupProtocol protocol) throws Exception {
        Topic wide = topic(2);
        Topic narrow = topic(1);
        wide.send(numbers(0, 3));
        narrow.send(numbers(3, 6));
        Group early = group(protocol);
        early.join(wide, narrow).awaitValues(6);
        early.closeMembers();

        narrow.send(numbers(6, 8));
        Group late = group(protocol);
        late.join(wide, narrow).awaitValues(8);
        late.closeMembers();

        assertEquals(Map.of(wide.partition(0), 2L, wide.partition(1), 1L, narrow.partition(0), 3L), early.committed());
        assertEquals(Map.of(wide.partition(0), 2L, wide.partition(1), 1L, narrow.partition(0), 5L), late.committed());
    }

    @UnderBothProtocols
    void aConsumerWithoutASubscriptionCommitsWithMetadata(GroupProtocol protocol) throws Exception {
        Topic topic = topic(2);
        topic.send(numbers(0, 2));
        Group group = group(protocol);
        OffsetAndMetadata offset = new OffsetAndMetadata(1, "checkpoint");
        try (Consumer<byte[], byte[]> consumer = group.consumer(Map.of())) {
            consumer.assign(List.of(topic.partition(0)));
            consumer.commitSync(Map.of(topic.partition(0), offset));
        }
        try (Consumer<byte[], byte[]> consumer = group.consumer(Map.of())) {
            var committed = consumer.committed(Set.of(topic.partition(0), topic.partition(1)));
            assertEquals(offset, committed.get(topic.partition(0)));
            assertNull(committed.get(topic.partition(1)));
        }
    }

    @Test
    void anEmptyGroupSwitchesProtocolAndKeepsItsOffsets() throws Exception {
        Topic topic = topic(1);
        String name = unique("group");
        int next = 0;
        for (GroupProtocol protocol : List.of(GroupProtocol.CLASSIC, GroupProtocol.CONSUMER, GroupProtocol.CLASSIC)) {
            List<String> values = numbers(next, next + 2);
            topic.send(values);
            assertEquals(values, Member.values(new Group(admin, name, protocol).read(topic, 2)));
            next += 2;
        }
    }
}
