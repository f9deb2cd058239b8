package millrace.interop;

import static millrace.interop.Await.awaitEqual;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import java.util.Map;
import java.util.OptionalLong;
import java.util.Set;
import org.apache.kafka.clients.admin.ListOffsetsOptions;
import org.apache.kafka.clients.admin.ListTransactionsOptions;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.admin.TransactionDescription;
import org.apache.kafka.clients.admin.TransactionState;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.common.IsolationLevel;
import org.apache.kafka.common.errors.ProducerFencedException;
import org.junit.jupiter.api.Test;

/** Epochs, fencing, and what an operator sees. */
class TransactionsTest extends Scenario {
    private final String id = unique("transaction");

    private Producer<String, String> begin(Map<String, ?> settings) {
        Producer<String, String> producer = producer(settings);
        producer.initTransactions();
        producer.beginTransaction();
        return producer;
    }

    private TransactionDescription describe() throws Exception {
        return admin.describeTransactions(List.of(id)).description(id).get();
    }

    private long stableOffset(Topic topic) throws Exception {
        var options = new ListOffsetsOptions(IsolationLevel.READ_COMMITTED);
        return admin.listOffsets(Map.of(topic.partition(0), OffsetSpec.latest()), options)
                .partitionResult(topic.partition(0)).get().offset();
    }

    @Test
    void eachTransactionHasItsOwnEpochAndAnOpenOneIsShown() throws Exception {
        Topic topic = topic(1);
        Producer<String, String> producer = begin(Map.of("transactional.id", id));
        topic.send(producer, List.of("a"));
        producer.commitTransaction();
        producer.beginTransaction();
        assertEquals(List.of(2L), topic.send(producer, List.of("b")));

        TransactionDescription open = describe();
        assertEquals(TransactionState.ONGOING, open.state());
        assertEquals(1, open.producerEpoch());
        assertEquals(Set.of(topic.partition(0)), open.topicPartitions());
        var ongoing = new ListTransactionsOptions().filterStates(Set.of(TransactionState.ONGOING));
        assertTrue(admin.listTransactions(ongoing).all().get().stream().anyMatch(it -> it.transactionalId().equals(id)));
        var producers = admin.describeProducers(Set.of(topic.partition(0))).partitionResult(topic.partition(0)).get();
        assertEquals(OptionalLong.of(2), producers.activeProducers().get(0).currentTransactionStartOffset());
        assertEquals(2, stableOffset(topic));
        producer.abortTransaction();
        awaitEqual("the marker", 4L, () -> stableOffset(topic));
    }

    @Test
    void aNewProducerFencesTheOld() throws Exception {
        Topic topic = topic(1);
        Producer<String, String> old = begin(Map.of("transactional.id", id));
        topic.send(old, List.of("a"));
        begin(Map.of("transactional.id", id));
        assertThrows(ProducerFencedException.class, old::commitTransaction);
        assertEquals(2, stableOffset(topic));
    }

    @Test
    void aProducerGoesOnAfterItsTransactionHasTimedOut() throws Exception {
        Topic topic = topic(1);
        Producer<String, String> producer = begin(Map.of("transactional.id", id, "transaction.timeout.ms", 3000));
        topic.send(producer, List.of("a"));
        awaitEqual("the timeout", TransactionState.COMPLETE_ABORT, () -> describe().state());
        producer.abortTransaction();
        producer.beginTransaction();
        assertEquals(List.of(2L), topic.send(producer, List.of("b")));
    }
}
