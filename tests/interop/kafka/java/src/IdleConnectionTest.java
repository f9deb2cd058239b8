package millrace.interop;

import static millrace.interop.Await.awaitTrue;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.GroupProtocol;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.errors.TimeoutException;
import org.junit.jupiter.api.Test;

/** Runs against one node that closes idle connections after two seconds and creates no topic unasked. */
class IdleConnectionTest extends Scenario {
    @Test
    void anIdempotentProducerGoesOnAfterItsIdleConnectionIsClosed() throws Exception {
        Topic topic = topic(1);
        Producer<String, String> producer = producer(Map.of("enable.idempotence", true));
        topic.send(producer, numbers(0, 3));
        double opened = metric(producer, "connection-creation-total");
        awaitTrue("the node to close every connection", () -> metric(producer, "connection-close-total") >= opened);

        assertEquals(List.of(3L, 4L, 5L), topic.send(producer, numbers(3, 6)));
        assertEquals(numbers(0, 6), group(GroupProtocol.CLASSIC).join(topic).awaitValues(6));
    }

    @Test
    void producingCreatesNoTopicWhenThatIsTurnedOff() throws Exception {
        String name = unique("absent");
        assertFails(
                TimeoutException.class,
                producer(Map.of("max.block.ms", 2000)).send(new ProducerRecord<>(name, "x")));
        assertFalse(admin.listTopics().names().get().contains(name));
    }

    private static double metric(Producer<?, ?> producer, String name) {
        return producer.metrics().entrySet().stream()
                .filter(entry -> entry.getKey().name().equals(name))
                .mapToDouble(entry -> (double) entry.getValue().metricValue())
                .sum();
    }
}
