package millrace.interop;

import static millrace.interop.Await.awaitEqual;
import static millrace.interop.Await.awaitTrue;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.FutureTask;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.kafka.clients.consumer.CommitFailedException;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.GroupProtocol;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.common.GroupType;
import org.apache.kafka.common.TopicPartition;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.parallel.Execution;
import org.junit.jupiter.api.parallel.ExecutionMode;

/** Partitions that change hands, in a group that changes its protocol one member at a time. */
@Execution(ExecutionMode.SAME_THREAD)
class MigrationTest extends Scenario {
    private static final int MEMBERS = 3;
    private static final int PARTITIONS = 6;

    private final Map<TopicPartition, Object> owners = new ConcurrentHashMap<>();
    private final Collection<String> faults = new ConcurrentLinkedQueue<>();

    @AfterEach
    void restartNodes() throws Exception {
        Cluster.heal();
    }

    @Test
    void eagerMembersMoveToTheConsumerProtocolAndBack() throws Exception {
        migrate(RangeAssignor.class, false, false);
    }

    @Test
    void staticMembersMoveToTheConsumerProtocolAndBack() throws Exception {
        migrate(RangeAssignor.class, true, false);
    }

    @Test
    void cooperativeMembersMoveAndComeBackThoughTheCoordinatorDies() throws Exception {
        migrate(CooperativeStickyAssignor.class, false, true);
    }

    @Test
    void aLateCommitForAPartitionThatHasMovedFails() throws Exception {
        assumeTrue(Cluster.IS_MILLRACE, "Kafka lets it overwrite the new owner's");
        Topic topic = topic(2);
        Group group = group(GroupProtocol.CONSUMER);
        try (Consumer<byte[], byte[]> late = group.consumer(Map.of())) {
            late.subscribe(List.of(topic.name));
            awaitEqual("both partitions", 2, () -> pollAndCount(late));
            Member heir = group.join(topic);
            awaitTrue("a partition to move", () -> pollAndCount(late) == 1 && heir.owned().size() == 1);

            var offsets = Map.of(heir.owned().iterator().next(), new OffsetAndMetadata(7));
            assertThrows(CommitFailedException.class, () -> late.commitSync(offsets));
            assertEquals(Map.of(), group.committed());
        }
    }

    private static int pollAndCount(Consumer<byte[], byte[]> consumer) {
        consumer.poll(Duration.ofMillis(50));
        return consumer.assignment().size();
    }

    /** Restarts each member under the consumer protocol, and then each under the classic one, while records flow. */
    private void migrate(Class<?> assignor, boolean isStatic, boolean killsCoordinator) throws Exception {
        Topic topic = topic(PARTITIONS);
        Group group = group(GroupProtocol.CLASSIC);
        List<Member> members = new ArrayList<>();
        for (int place = 0; place < MEMBERS; place++) {
            members.add(join(group, topic, GroupProtocol.CLASSIC, assignor, isStatic ? "host-" + place : null));
        }
        group.awaitShares(2, 2, 2);
        AtomicBoolean isDone = new AtomicBoolean();
        atEnd(() -> isDone.set(true));
        Producer<String, String> producer = producer(Map.of("linger.ms", 50));
        FutureTask<Integer> sent = new FutureTask<>(() -> sendUntil(isDone, topic, producer));
        new Thread(sent).start();

        for (GroupProtocol protocol : List.of(GroupProtocol.CONSUMER, GroupProtocol.CLASSIC)) {
            for (int place = 0; place < MEMBERS; place++) {
                members.get(place).close();
                members.set(place, join(group, topic, protocol, assignor, isStatic ? "host-" + place : null));
                if (killsCoordinator && protocol == GroupProtocol.CONSUMER && place == 1) {
                    Cluster.kill(group.describe().coordinator().id());
                }
                group.awaitShares(2, 2, 2);
                members.get(place).awaitValues(1);
            }
            awaitEqual("the group's type", GroupType.parse(protocol.name()), () -> group.describe().type());
        }

        isDone.set(true);
        assertEquals(sorted(numbers(0, sent.get())), group.awaitValues(sent.get()));
        assertEquals(List.of(), List.copyOf(faults));
    }

    /** Returns how many records it has sent. */
    private static int sendUntil(AtomicBoolean isDone, Topic topic, Producer<String, String> producer)
            throws Exception {
        int count = 0;
        while (!isDone.get()) {
            count += topic.send(producer, numbers(count, count + 10 * PARTITIONS)).size();
        }
        return count;
    }

    private Member join(Group group, Topic topic, GroupProtocol protocol, Class<?> assignor, String instance) {
        Map<String, Object> settings = new HashMap<>();
        if (protocol == GroupProtocol.CLASSIC) {
            settings.put("partition.assignment.strategy", assignor.getName());
        }
        if (instance != null) {
            settings.put("group.instance.id", instance);
        }
        return group.join(
                protocol, settings, (consumer, member) -> consumer.subscribe(List.of(topic.name), new Witness(member)));
    }

    /** Notes each time that a member gets a partition which another still has, or loses one without warning. */
    private final class Witness implements ConsumerRebalanceListener {
        private final ConsumerRebalanceListener member;

        Witness(ConsumerRebalanceListener member) {
            this.member = member;
        }

        @Override
        public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
            for (TopicPartition partition : partitions) {
                if (owners.put(partition, this) != null) {
                    faults.add(partition + " has two owners");
                }
            }
            member.onPartitionsAssigned(partitions);
        }

        @Override
        public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
            member.onPartitionsRevoked(partitions);
            partitions.forEach(partition -> owners.remove(partition, this));
        }

        @Override
        public void onPartitionsLost(Collection<TopicPartition> partitions) {
            faults.add(partitions + " were lost");
            member.onPartitionsLost(partitions);
        }
    }
}
