package millrace.interop;

import static millrace.interop.Await.awaitEqual;
import static millrace.interop.Await.awaitTrue;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.FutureTask;
import java.util.stream.LongStream;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.GroupProtocol;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.errors.RetriableException;
import org.apache.kafka.common.errors.TimeoutException;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.parallel.Execution;
import org.junit.jupiter.api.parallel.ExecutionMode;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Nodes that go down and come back. */
@Execution(ExecutionMode.SAME_THREAD)
class ReplicationTest extends Scenario {
    private static final Map<String, Integer> IMPATIENT =
            Map.of("delivery.timeout.ms", 4000, "request.timeout.ms", 3000, "max.block.ms", 4000);

    @AfterEach
    void restartNodes() throws Exception {
        Cluster.heal();
    }

    @ParameterizedTest
    @ValueSource(strings = {"SIGKILL", "SIGTERM"})
    void whenALeaderGoesClientsCarryOnAndNothingIsLostOrDoubled(String signal) throws Exception {
        Topic topic = topic(1);
        List<Member> members = membersUnderBothProtocols(topic);
        Producer<String, String> producer = producer(Map.of("batch.size", 200));
        topic.send(producer, numbers(0, 100));
        for (Member member : members) {
            member.awaitValues(100);
        }

        int leader = topic.leader();
        FutureTask<List<Long>> inFlight = new FutureTask<>(() -> topic.send(producer, numbers(100, 10_000)));
        new Thread(inFlight).start();
        members.get(0).awaitValues(101);
        if (signal.equals("SIGKILL")) {
            Cluster.kill(leader);
        } else {
            Cluster.stop(leader);
        }
        assertEquals(LongStream.range(100, 10_000).boxed().toList(), inFlight.get());
        topic.send(producer, numbers(10_000, 10_100));

        awaitTrue("another leader", () -> topic.leader() != leader);
        for (Member member : members) {
            assertEquals(numbers(0, 10_100), member.awaitValues(10_100));
            member.close();
        }
    }

    @Test
    void aFollowerLeavesTheInSyncListAndReturnsWhenItHasCaughtUp() throws Exception {
        Topic topic = topic(1);
        int leader = topic.leader();
        int follower = leader % 3 + 1;
        awaitEqual("every replica to be in sync", Cluster.NODES, topic::inSync);

        Cluster.kill(follower);
        topic.send(numbers(0, 100));
        awaitEqual("the follower to drop out", Set.of(leader, follower % 3 + 1), topic::inSync);

        Cluster.heal();
        awaitEqual("the follower to return", Cluster.NODES, topic::inSync);
    }

    @Test
    void aTopicWithOneReplicaIsUnavailableButNotLostWhileItsNodeIsDown() throws Exception {
        Topic topic = create(new NewTopic(unique("topic"), 1, (short) 1));
        topic.send(numbers(0, 3));

        Cluster.kill(topic.leader());
        assertFails(TimeoutException.class, producer(IMPATIENT).send(new ProducerRecord<>(topic.name, "refused")));

        Cluster.heal();
        topic.send(numbers(3, 6));
        for (Member member : membersUnderBothProtocols(topic)) {
            assertEquals(numbers(0, 6), member.awaitValues(6));
            member.close();
        }
    }

    @Test
    void withTwoOfThreeNodesDownNoWriteIsAcknowledged() throws Exception {
        Topic topic = topic(1);
        List<Producer<String, String>> producers = new ArrayList<>(List.of(impatientProducer(topic, "all")));
        if (Cluster.IS_MILLRACE) {
            // Kafka's leader would acknowledge this alone.
            producers.add(impatientProducer(topic, "1"));
        }

        int leader = topic.leader();
        for (int node : Cluster.NODES) {
            if (node != leader) {
                Cluster.kill(node);
            }
        }
        producers.stream()
                .map(producer -> producer.send(new ProducerRecord<>(topic.name, "in doubt")))
                .toList()
                .forEach(outcome -> assertFails(RetriableException.class, outcome));
    }

    @Test
    void closingWithoutAClusterGivesUpAndReportsWhatWasNotCommitted() throws Exception {
        Topic topic = topic(1);
        topic.send(numbers(0, 2));
        Map<Group, Consumer<byte[], byte[]>> consumers = new HashMap<>();
        for (GroupProtocol protocol : List.of(GroupProtocol.CLASSIC, GroupProtocol.CONSUMER)) {
            Group group = group(protocol);
            Consumer<byte[], byte[]> consumer = group.consumer(Map.of("max.poll.records", 1));
            consumers.put(group, consumer);
            consumer.subscribe(List.of(topic.name));
            assertEquals(1, consumer.poll(Await.PATIENCE).count());
            consumer.commitSync();
            assertEquals(1, consumer.poll(Await.PATIENCE).count());
        }

        for (int node : Cluster.NODES) {
            Cluster.kill(node);
        }
        Duration brief = Duration.ofSeconds(1);
        for (Consumer<byte[], byte[]> consumer : consumers.values()) {
            assertThrows(TimeoutException.class, () -> consumer.commitSync(brief));
            consumer.close(CloseOptions.timeout(brief));
        }

        Cluster.heal();
        for (Group group : consumers.keySet()) {
            assertEquals(Map.of(topic.partition(0), 1L), group.committed());
        }
    }

    private List<Member> membersUnderBothProtocols(Topic topic) {
        return List.of(group(GroupProtocol.CLASSIC).join(topic), group(GroupProtocol.CONSUMER).join(topic));
    }

    /** One that has written already, so that it needs nothing more from the cluster than an acknowledgement. */
    private Producer<String, String> impatientProducer(Topic topic, String acks) throws Exception {
        Map<String, Object> settings = new HashMap<>(IMPATIENT);
        settings.put("acks", acks);
        Producer<String, String> producer = producer(settings);
        topic.send(producer, numbers(0, 1));
        return producer;
    }
}
