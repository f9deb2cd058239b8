package millrace.interop;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.GroupProtocol;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.errors.InvalidTopicException;
import org.apache.kafka.common.errors.RecordTooLargeException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Acknowledgements and idempotence. */
class ProducersTest extends Scenario {
    @ParameterizedTest
    @ValueSource(strings = {"0", "1", "all"})
    void pipelinedBatchesArriveInOrder(String acks) throws Exception {
        Topic topic = topic(1);
        List<Long> offsets = topic.send(producer(Map.of("acks", acks, "batch.size", 200)), numbers(0, 2000));

        assertEquals(acks.equals("0") ? -1 : 1999, offsets.get(1999));
        assertEquals(numbers(0, 2000), group(GroupProtocol.CLASSIC).join(topic).awaitValues(2000));
    }

    @Test
    void anIdempotentProducerGoesOnIntoARecreatedTopic() throws Exception {
        Topic deleted = topic(1);
        Producer<String, String> producer = producer(Map.of("enable.idempotence", true));
        deleted.send(producer, numbers(0, 3));
        admin.deleteTopics(List.of(deleted.name)).all().get();
        deleted.awaitDeletion();

        Topic recreated = create(newTopic(deleted.name, 1));
        assertEquals(List.of(0L, 1L, 2L), recreated.send(producer, numbers(3, 6)));
        assertEquals(numbers(3, 6), group(GroupProtocol.CLASSIC).join(recreated).awaitValues(3));
    }

    @Test
    void anIdempotentProducerGoesOnAfterARecordThatIsTooLarge() throws Exception {
        Topic topic = topic(1, Map.of("max.message.bytes", "2000"));
        Producer<String, String> producer = producer(Map.of("enable.idempotence", true));
        topic.send(producer, numbers(0, 1));
        assertFails(RecordTooLargeException.class, producer.send(new ProducerRecord<>(topic.name, "x".repeat(3000))));
        assertEquals(List.of(1L), topic.send(producer, numbers(1, 2)));
    }

    @Test
    void producingCreatesAMissingTopic() throws Exception {
        Producer<String, String> producer = producer();
        String name = unique("new");
        assertEquals(0, producer.send(new ProducerRecord<>(name, "first")).get().offset());
        assertEquals(1, producer.partitionsFor(name).size());
    }

    @Test
    void aConsumerThatDeclinesToCreateATopicCreatesNone() throws Exception {
        String name = unique("absent");
        Map<String, Boolean> declining = Map.of("allow.auto.create.topics", false);
        try (Consumer<byte[], byte[]> consumer = group(GroupProtocol.CLASSIC).consumer(declining)) {
            assertEquals(List.of(), consumer.partitionsFor(name));
        }
        assertEquals(2, create(newTopic(name, 2)).describe().partitions().size());
    }

    @Test
    void anInvalidTopicNameIsRefused() {
        assertFails(InvalidTopicException.class, producer().send(new ProducerRecord<>("no spaces", "x")));
    }
}
