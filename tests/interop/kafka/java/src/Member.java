package millrace.interop;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.SECONDS;
import static millrace.interop.Await.awaitTrue;

import java.time.Duration;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.WakeupException;

/**
 * A consumer on a thread of its own, written as Kafka's documentation advises. It commits only when it gives
 * partitions up, which includes closing, so a record read twice shows that such a commit was lost.
 */
final class Member implements ConsumerRebalanceListener {
    interface Subscription {
        void apply(Consumer<byte[], byte[]> consumer, ConsumerRebalanceListener listener);
    }

    private final Consumer<byte[], byte[]> consumer;
    private final CompletableFuture<Void> finished;
    private final AtomicBoolean woken = new AtomicBoolean();
    private final Map<TopicPartition, OffsetAndMetadata> processed = new HashMap<>();
    private final Set<TopicPartition> owned = ConcurrentHashMap.newKeySet();
    private final Collection<ConsumerRecord<byte[], byte[]>> records = new ConcurrentLinkedQueue<>();
    private final Collection<String> changes = new ConcurrentLinkedQueue<>();

    Member(Consumer<byte[], byte[]> consumer, Subscription subscription) {
        this.consumer = consumer;
        finished = CompletableFuture.runAsync(() -> run(subscription), task -> {
            Thread thread = new Thread(task, "member");
            thread.setDaemon(true);
            thread.start();
        });
    }

    static List<String> values(Collection<ConsumerRecord<byte[], byte[]>> records) {
        return records.stream().map(record -> record.value() == null ? "" : new String(record.value(), UTF_8)).toList();
    }

    private void run(Subscription subscription) {
        try (consumer) {
            subscription.apply(consumer, this);
            while (!woken.get()) {
                poll();
            }
        }
    }

    private void poll() {
        try {
            // Only a record or wakeup() ends this wait.
            for (ConsumerRecord<byte[], byte[]> record : consumer.poll(Duration.ofHours(1))) {
                processed.put(
                        new TopicPartition(record.topic(), record.partition()),
                        new OffsetAndMetadata(record.offset() + 1, record.leaderEpoch(), ""));
                records.add(record);
            }
        } catch (WakeupException wakeup) {
            if (!woken.get()) {
                throw wakeup;
            }
        }
    }

    @Override
    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
        note("assigned", partitions);
        owned.addAll(partitions);
    }

    @Override
    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
        try {
            consumer.commitSync(processed);
        } catch (WakeupException wakeup) {
            consumer.commitSync(processed);
            // The commit has used the wake-up that was meant for poll().
            consumer.wakeup();
        }
        release("revoked", partitions);
    }

    @Override
    public void onPartitionsLost(Collection<TopicPartition> partitions) {
        release("lost", partitions);
    }

    private void release(String change, Collection<TopicPartition> partitions) {
        note(change, partitions);
        processed.keySet().removeAll(partitions);
        owned.removeAll(partitions);
    }

    private void note(String change, Collection<TopicPartition> partitions) {
        if (!partitions.isEmpty()) {
            changes.add(change + " " + partitions.size());
        }
    }

    boolean isLive() {
        throwIfFailed();
        return !finished.isDone();
    }

    Set<TopicPartition> owned() {
        return Set.copyOf(owned);
    }

    List<Integer> partitions() {
        return owned.stream().map(TopicPartition::partition).sorted().toList();
    }

    /** What the listener was told, with how many partitions: "assigned 4", "revoked 2". */
    List<String> changes() {
        return List.copyOf(changes);
    }

    List<ConsumerRecord<byte[], byte[]>> records() {
        throwIfFailed();
        return List.copyOf(records);
    }

    List<String> values() {
        return values(records());
    }

    /** What it has read, in the order read, once that is at least {@code count} records. */
    List<String> awaitValues(int count) throws Exception {
        awaitTrue(count + " records", () -> records().size() >= count);
        return values();
    }

    void wakeUp() {
        if (!woken.getAndSet(true)) {
            consumer.wakeup();
        }
    }

    void close() throws Exception {
        wakeUp();
        finished.get(Await.PATIENCE.toSeconds(), SECONDS);
    }

    private void throwIfFailed() {
        finished.getNow(null);
    }
}
