package millrace.interop;

import static java.util.stream.Collectors.toMap;
import static java.util.stream.Collectors.toSet;
import static millrace.interop.Await.awaitEqual;

import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Future;
import java.util.function.Supplier;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.ListOffsetsResult.ListOffsetsResultInfo;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.admin.TopicDescription;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.Node;
import org.apache.kafka.common.TopicPartition;

/** A topic that exists. */
final class Topic {
    final String name;
    private final Admin admin;
    private final Supplier<Producer<String, String>> producers;
    private int partitionCount;

    Topic(Admin admin, String name, Supplier<Producer<String, String>> producers) {
        this.admin = admin;
        this.name = name;
        this.producers = producers;
    }

    static Set<Integer> ids(Collection<Node> nodes) {
        return nodes.stream().map(Node::id).collect(toSet());
    }

    TopicPartition partition(int id) {
        return new TopicPartition(name, id);
    }

    TopicDescription describe() throws Exception {
        return admin.describeTopics(List.of(name)).allTopicNames().get().get(name);
    }

    int leader() throws Exception {
        return describe().partitions().get(0).leader().id();
    }

    Set<Integer> inSync() throws Exception {
        return ids(describe().partitions().get(0).isr());
    }

    ListOffsetsResultInfo find(OffsetSpec place) throws Exception {
        return admin.listOffsets(Map.of(partition(0), place)).partitionResult(partition(0)).get();
    }

    /** Kafka answers an admin request before its brokers have acted on it. */
    void awaitPartitions(int count) throws Exception {
        partitionCount = count;
        awaitEqual("the partitions of " + name, count, () -> {
            Map<TopicPartition, OffsetSpec> ends = describe().partitions().stream()
                    .collect(toMap(each -> partition(each.partition()), each -> OffsetSpec.latest()));
            return admin.listOffsets(ends).all().get().size();
        });
    }

    void awaitDeletion() throws Exception {
        awaitEqual(name + " to go", false, () -> admin.listTopics().names().get().contains(name));
    }

    /** Deals the values out to the partitions in turn, and returns their offsets. */
    List<Long> send(List<String> values) throws Exception {
        try (Producer<String, String> producer = producers.get()) {
            return send(producer, values);
        }
    }

    List<Long> send(Producer<String, String> producer, List<String> values) throws Exception {
        List<Future<RecordMetadata>> outcomes = new ArrayList<>();
        for (String value : values) {
            outcomes.add(producer.send(new ProducerRecord<>(name, outcomes.size() % partitionCount, null, value)));
        }
        List<Long> offsets = new ArrayList<>();
        for (Future<RecordMetadata> outcome : outcomes) {
            offsets.add(outcome.get().offset());
        }
        return offsets;
    }
}
