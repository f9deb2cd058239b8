package millrace.interop;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.stream.Collectors.groupingBy;
import static millrace.interop.Await.awaitEqual;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import java.util.stream.IntStream;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.GroupProtocol;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.clients.producer.RoundRobinPartitioner;
import org.apache.kafka.common.TopicPartitionInfo;
import org.apache.kafka.common.utils.Utils;
import org.junit.jupiter.api.Test;

/** Topics and partitions. */
class TopicsTest extends Scenario {
    @Test
    void eachPartitionHasALeaderOfItsOwnAndTwoFollowers() throws Exception {
        List<TopicPartitionInfo> partitions = create(new NewTopic(unique("email.send"), 3, (short) 3))
                .describe()
                .partitions();
        assertEquals(3, partitions.size());
        assertEquals(Cluster.NODES, Topic.ids(partitions.stream().map(TopicPartitionInfo::leader).toList()));
        partitions.forEach(partition -> assertEquals(Cluster.NODES, Topic.ids(partition.replicas())));
    }

    @UnderBothProtocols
    void runningClientsUseNewPartitionsAndSkipNothing(GroupProtocol protocol) throws Exception {
        Topic topic = topic(3);
        Map<String, Integer> attentive = Map.of("metadata.max.age.ms", 500);
        Producer<String, String> producer = producer(attentive);
        Group group = group(protocol);
        Member member = group.join(attentive, topic);
        topic.send(producer, numbers(0, 3));
        group.awaitValues(3);

        admin.createPartitions(Map.of(topic.name, NewPartitions.increaseTo(5))).all().get();
        topic.awaitPartitions(5);
        topic.send(producer, numbers(3, 13));

        assertEquals(numbers(0, 13), group.awaitValues(13));
        awaitEqual("the new partitions", List.of(0, 1, 2, 3, 4), member::partitions);
    }

    @UnderBothProtocols
    void recordsWithOneKeyShareAPartitionAndKeepTheirOrder(GroupProtocol protocol) throws Exception {
        Topic topic = topic(3);
        Producer<String, String> producer = producer();
        for (String value : numbers(0, 300)) {
            producer.send(new ProducerRecord<>(topic.name, "key-" + Integer.parseInt(value) % 10, value));
        }

        List<ConsumerRecord<byte[], byte[]>> records = group(protocol).read(topic, 300);
        assertEquals(numbers(0, 300), sorted(Member.values(records)));
        for (ConsumerRecord<byte[], byte[]> record : records) {
            assertEquals(Utils.toPositive(Utils.murmur2(record.key())) % 3, record.partition());
        }
        records.stream().collect(groupingBy(record -> new String(record.key(), UTF_8))).values().stream()
                .map(Member::values)
                .forEach(values -> assertEquals(sorted(values), values));
    }

    @UnderBothProtocols
    void recordsWithoutAKeyFillABatchBeforeTheyMoveOn(GroupProtocol protocol) throws Exception {
        List<Integer> partitions = partitionsOfKeylessRecords(protocol, Map.of("batch.size", 512), 2000);
        long moves = IntStream.range(1, 2000).filter(i -> !partitions.get(i).equals(partitions.get(i - 1))).count();
        assertTrue(moves > 0 && moves < 200, moves + " moves");
    }

    @UnderBothProtocols
    void roundRobinRecordsVisitEachPartitionInTurn(GroupProtocol protocol) throws Exception {
        List<Integer> partitions =
                partitionsOfKeylessRecords(protocol, Map.of("partitioner.class", RoundRobinPartitioner.class), 9);
        assertEquals(List.of(0, 1, 2), sorted(partitions.subList(0, 3)));
        assertEquals(partitions.subList(0, 6), partitions.subList(3, 9));
    }

    @UnderBothProtocols
    void onePartitionShowsEveryReaderTheSameOrder(GroupProtocol protocol) throws Exception {
        Topic topic = topic(1);
        List<Producer<String, String>> producers = List.of(producer(), producer());
        List<Future<RecordMetadata>> outcomes = new ArrayList<>();
        for (String value : numbers(0, 500)) {
            outcomes.add(producers.get(outcomes.size() % 2).send(new ProducerRecord<>(topic.name, value)));
        }
        String[] byOffset = new String[500];
        for (String value : numbers(0, 500)) {
            byOffset[(int) outcomes.get(Integer.parseInt(value)).get().offset()] = value;
        }

        assertEquals(List.of(byOffset), group(protocol).join(topic).awaitValues(500));
        assertEquals(List.of(byOffset), group(protocol).join(topic).awaitValues(500));
    }

    @UnderBothProtocols
    void aRecordThatWasReadCanBeReadAgain(GroupProtocol protocol) throws Exception {
        Topic topic = topic(1);
        topic.send(numbers(0, 6));
        Group group = group(protocol);
        assertEquals(numbers(0, 6), Member.values(group.read(topic, 6)));

        long start = topic.find(OffsetSpec.earliest()).offset();
        admin.alterConsumerGroupOffsets(group.name, Map.of(topic.partition(0), new OffsetAndMetadata(start)))
                .all()
                .get();
        assertEquals(numbers(0, 6), Member.values(group.read(topic, 6)));
    }

    /** Where each record was read from, in the order sent. */
    private List<Integer> partitionsOfKeylessRecords(GroupProtocol protocol, Map<String, ?> settings, int count)
            throws Exception {
        Topic topic = topic(3);
        Producer<String, String> producer = producer(settings);
        numbers(0, count).forEach(value -> producer.send(new ProducerRecord<>(topic.name, value)));
        return group(protocol).read(topic, count).stream()
                .sorted((left, right) -> Arrays.compare(left.value(), right.value()))
                .map(ConsumerRecord::partition)
                .toList();
    }
}
