package millrace.interop;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.ListOffsetsResult.ListOffsetsResultInfo;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.GroupProtocol;
import org.apache.kafka.clients.consumer.OffsetOutOfRangeException;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.internals.RecordHeader;
import org.apache.kafka.common.record.TimestampType;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

/** What a record carries, and how records are found. */
class RecordsTest extends Scenario {
    private final long now = System.currentTimeMillis();

    @ParameterizedTest(name = "{0}, {1}")
    @CsvSource({"none,CLASSIC", "none,CONSUMER", "gzip,CLASSIC", "snappy,CONSUMER", "lz4,CLASSIC", "zstd,CONSUMER"})
    void keysValuesHeadersAndTombstonesComeBackByteForByte(String codec, GroupProtocol protocol) throws Exception {
        Topic topic = topic(1);
        byte[] binary = new byte[100_000];
        new Random(1).nextBytes(binary);
        byte[][] samples = {"こんにちは, مرحبا, 🙂".getBytes(UTF_8), binary, {}, null};
        Producer<byte[], byte[]> producer =
                producer(Map.of("compression.type", codec, "batch.size", 500_000), new ByteArraySerializer());
        List<ProducerRecord<byte[], byte[]>> sent = new ArrayList<>();
        for (byte[] key : samples) {
            for (byte[] value : samples) {
                List<Header> headers = List.of(new RecordHeader("twice", key), new RecordHeader("twice", value));
                sent.add(new ProducerRecord<>(topic.name, 0, key, value, headers));
            }
        }
        sent.forEach(producer::send);

        List<ConsumerRecord<byte[], byte[]>> read = group(protocol).read(topic, sent.size());
        assertEquals(sent.size(), read.size());
        for (int i = 0; i < sent.size(); i++) {
            assertArrayEquals(sent.get(i).key(), read.get(i).key());
            assertArrayEquals(sent.get(i).value(), read.get(i).value());
            assertArrayEquals(sent.get(i).headers().toArray(), read.get(i).headers().toArray());
        }
    }

    @Test
    void createTimeKeepsTheProducersTimestamps() throws Exception {
        Topic topic = topic(1);
        sendBatch(topic, "none", 100, 300, 200);
        List<ConsumerRecord<byte[], byte[]>> read = group(GroupProtocol.CLASSIC).read(topic, 3);
        assertEquals(List.of(now - 100, now - 300, now - 200), read.stream().map(ConsumerRecord::timestamp).toList());
        assertEquals(TimestampType.CREATE_TIME, read.get(0).timestampType());
    }

    @ParameterizedTest
    @ValueSource(strings = {"none", "zstd"})
    void logAppendTimeReplacesTheProducersTimestamps(String codec) throws Exception {
        Topic topic = topic(1, Map.of("message.timestamp.type", "LogAppendTime"));
        long appended = sendBatch(topic, codec, 9000, 8000).timestamp();
        assertTrue(now <= appended && appended <= System.currentTimeMillis(), "appended at " + appended);

        for (ConsumerRecord<byte[], byte[]> record : group(GroupProtocol.CLASSIC).read(topic, 2)) {
            assertEquals(TimestampType.LOG_APPEND_TIME, record.timestampType());
            assertEquals(appended, record.timestamp());
        }
        assertEquals(0, topic.find(OffsetSpec.forTimestamp(now)).offset());
        assertEquals(appended, topic.find(OffsetSpec.maxTimestamp()).timestamp());
    }

    @ParameterizedTest
    @ValueSource(strings = {"none", "gzip", "snappy", "lz4", "zstd"})
    void aSearchByTimeLandsOnTheRecordAndNotOnItsBatch(String codec) throws Exception {
        Topic topic = topic(1);
        sendBatch(topic, codec, 900, 800, 700);
        sendBatch(topic, codec, 600, 100, 400);
        sendBatch(topic, codec, 300);

        assertFound(0, now - 900, topic.find(OffsetSpec.forTimestamp(0)));
        assertFound(1, now - 800, topic.find(OffsetSpec.forTimestamp(now - 800)));
        assertFound(2, now - 700, topic.find(OffsetSpec.forTimestamp(now - 799)));
        assertFound(4, now - 100, topic.find(OffsetSpec.forTimestamp(now - 400)));
        assertFound(-1, -1, topic.find(OffsetSpec.forTimestamp(now)));
        assertFound(4, now - 100, topic.find(OffsetSpec.maxTimestamp()));
        assertFound(0, -1, topic.find(OffsetSpec.earliest()));
        assertFound(7, -1, topic.find(OffsetSpec.latest()));
    }

    @Test
    void anEmptyPartitionHasNoNewestRecord() throws Exception {
        Topic topic = topic(1);
        assertFound(-1, -1, topic.find(OffsetSpec.maxTimestamp()));
        assertFound(0, -1, topic.find(OffsetSpec.latest()));
    }

    @Test
    void aConsumerSeeksIntoTheMiddleOfABatch() throws Exception {
        Topic topic = topic(1);
        sendBatch(topic, "lz4", 300, 200, 100);
        try (Consumer<byte[], byte[]> consumer = group(GroupProtocol.CLASSIC).consumer(Map.of())) {
            consumer.assign(List.of(topic.partition(0)));
            long offset = consumer.offsetsForTimes(Map.of(topic.partition(0), now - 250))
                    .get(topic.partition(0))
                    .offset();
            consumer.seek(topic.partition(0), offset);
            assertEquals(now - 200, consumer.poll(Await.PATIENCE).iterator().next().timestamp());
        }
    }

    @Test
    void aCompactedTopicIsReadToItsEnd() throws Exception {
        // Kafka would end its newest segment only with a further write.
        assumeTrue(Cluster.IS_MILLRACE);
        Topic topic = topic(1, Map.of("cleanup.policy", "compact", "delete.retention.ms", "0", "segment.ms", "1"));
        Producer<byte[], byte[]> producer =
                producer(Map.of("compression.type", "snappy", "linger.ms", 1000), new ByteArraySerializer());
        for (byte key : "abcab".getBytes(UTF_8)) {
            producer.send(new ProducerRecord<>(topic.name, new byte[] {key}, new byte[500]));
        }
        producer.flush();
        producer.send(new ProducerRecord<>(topic.name, new byte[] {'a'}, null)).get();

        try (Consumer<byte[], byte[]> consumer = group(GroupProtocol.CLASSIC).consumer(Map.of())) {
            consumer.assign(List.of(topic.partition(0)));
            Await.awaitEqual("only the live keys and the last record to be left", List.of(2L, 4L, 5L), () -> {
                consumer.seek(topic.partition(0), 0);
                List<Long> offsets = new ArrayList<>();
                Await.awaitEqual("the end", 6L, () -> {
                    consumer.poll(Duration.ofMillis(50)).forEach(record -> offsets.add(record.offset()));
                    return consumer.position(topic.partition(0));
                });
                return offsets;
            });
        }
    }

    @Test
    void anOffsetBeyondTheEndIsOutOfRange() throws Exception {
        Topic topic = topic(1);
        topic.send(numbers(0, 3));
        Map<String, String> strict = Map.of("auto.offset.reset", "none");
        try (Consumer<byte[], byte[]> consumer = group(GroupProtocol.CLASSIC).consumer(strict)) {
            consumer.assign(List.of(topic.partition(0)));
            consumer.seek(topic.partition(0), 100);
            assertThrows(OffsetOutOfRangeException.class, () -> consumer.poll(Await.PATIENCE));
        }
    }

    @Test
    void batchesOverTheFetchLimitsStillArriveFromEveryPartition() throws Exception {
        Topic topic = topic(9);
        topic.send(numbers(0, 27));
        Group group = group(GroupProtocol.CLASSIC);
        group.join(Map.of("fetch.max.bytes", 1, "max.partition.fetch.bytes", 1), topic);
        assertEquals(numbers(0, 27), group.awaitValues(27));
    }

    @Test
    void aReadCommittedConsumerSeesPlainRecords() throws Exception {
        Topic topic = topic(1);
        topic.send(numbers(0, 3));
        Member member = group(GroupProtocol.CLASSIC).join(Map.of("isolation.level", "read_committed"), topic);
        assertEquals(numbers(0, 3), member.awaitValues(3));
    }

    /** Sends one batch, whose records are this many milliseconds old. */
    private RecordMetadata sendBatch(Topic topic, String codec, long... ages) throws Exception {
        Producer<String, String> producer = producer(Map.of("compression.type", codec, "linger.ms", 60_000));
        List<Future<RecordMetadata>> outcomes = Arrays.stream(ages)
                .mapToObj(age -> producer.send(new ProducerRecord<>(topic.name, 0, now - age, "key", "value")))
                .toList();
        producer.flush();
        return outcomes.get(0).get();
    }

    private static void assertFound(long offset, long timestamp, ListOffsetsResultInfo found) {
        assertEquals(List.of(offset, timestamp), List.of(found.offset(), found.timestamp()));
    }
}
