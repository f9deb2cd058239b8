package millrace.interop;

import static org.junit.jupiter.api.Assertions.assertAll;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.time.Duration;
import java.util.ArrayDeque;
import java.util.Collection;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.UUID;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.stream.IntStream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.GroupProtocol;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.common.serialization.Serializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.function.Executable;

/** Gives a scenario topics and groups of its own, and clients that are closed when it ends. */
abstract class Scenario {
    private final Deque<Executable> cleanups = new ArrayDeque<>();
    final Admin admin = Admin.create(Map.of("bootstrap.servers", Cluster.BOOTSTRAP));

    @AfterEach
    void closeClients() {
        cleanups.addLast(() -> admin.close(Duration.ZERO));
        assertAll(cleanups.stream());
    }

    void atEnd(Executable cleanup) {
        cleanups.addFirst(cleanup);
    }

    static String unique(String prefix) {
        return prefix + "-" + UUID.randomUUID().toString().substring(0, 8);
    }

    static NewTopic newTopic(String name, int partitions) {
        return new NewTopic(name, Optional.of(partitions), Optional.empty());
    }

    Topic topic(int partitions) throws Exception {
        return topic(partitions, Map.of());
    }

    Topic topic(int partitions, Map<String, String> settings) throws Exception {
        return create(newTopic(unique("topic"), partitions).configs(settings));
    }

    Topic create(NewTopic request) throws Exception {
        admin.createTopics(List.of(request)).all().get();
        Topic topic = new Topic(admin, request.name(), this::producer);
        topic.awaitPartitions(request.numPartitions());
        return topic;
    }

    Group group(GroupProtocol protocol) {
        Group group = new Group(admin, unique("group"), protocol);
        atEnd(group::closeMembers);
        return group;
    }

    Producer<String, String> producer() {
        return producer(Map.of());
    }

    Producer<String, String> producer(Map<String, ?> settings) {
        return producer(settings, new StringSerializer());
    }

    <T> Producer<T, T> producer(Map<String, ?> settings, Serializer<T> serializer) {
        Map<String, Object> all = new HashMap<>(settings);
        all.put("bootstrap.servers", Cluster.BOOTSTRAP);
        Producer<T, T> producer = new KafkaProducer<>(all, serializer, serializer);
        atEnd(() -> producer.close(Duration.ZERO));
        return producer;
    }

    /** The values of the records numbered from {@code start} up to {@code end}, which sort in that order. */
    static List<String> numbers(int start, int end) {
        return IntStream.range(start, end).mapToObj("%05d"::formatted).toList();
    }

    static <T extends Comparable<T>> List<T> sorted(Collection<T> items) {
        return items.stream().sorted().toList();
    }

    static <T extends Throwable> T assertFails(Class<T> cause, Future<?> outcome) {
        return assertInstanceOf(cause, assertThrows(ExecutionException.class, outcome::get).getCause());
    }
}
