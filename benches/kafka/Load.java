import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Random;
import java.util.UUID;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.AtomicLongArray;
import java.util.concurrent.atomic.AtomicReference;
import java.util.concurrent.locks.LockSupport;
import java.util.function.BooleanSupplier;
import java.util.stream.IntStream;
import org.HdrHistogram.ConcurrentHistogram;
import org.HdrHistogram.Histogram;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * The Kafka client that loads every system. It lives through all runs, so that its own JVM is warm.
 *
 * <p>Each line of input is an order of KEY=VALUE words, and is answered with a line of JSON. Keys that begin with
 * "topic." or "producer." are Kafka's settings. Any failure ends the program.
 */
public final class Load {
    private static final ExecutorService THREADS = Executors.newCachedThreadPool();
    private static final long PATIENCE_NANOS = TimeUnit.MINUTES.toNanos(5);
    /** Kafka's controller refuses a change of 10,000 partitions. */
    private static final int CREATED_AT_ONCE = 5000;
    private static final byte[] NOISE = new byte[4 << 20];

    private final Map<String, String> order = new HashMap<>();
    private final Histogram acknowledged = new ConcurrentHistogram(3);
    private final Histogram endToEnd = new ConcurrentHistogram(3);
    private final AtomicLong longestGap = new AtomicLong();
    private final AtomicLongArray tenths = new AtomicLongArray(10);
    private final AtomicReference<Exception> failure = new AtomicReference<>();
    private volatile long expected = Long.MAX_VALUE;

    private Load(String line) {
        for (String word : line.split(" ")) {
            String[] pair = word.split("=", 2);
            order.put(pair[0], pair[1]);
        }
    }

    public static void main(String[] arguments) {
        new Random(1).nextBytes(NOISE);
        try (var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8))) {
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                System.out.println(new Load(line).obey());
            }
            System.exit(0);
        } catch (Exception error) {
            error.printStackTrace();
            System.exit(1);
        }
    }

    private String obey() throws Exception {
        long start = System.nanoTime();
        switch (order.get("do")) {
            case "create" -> create();
            case "delete" -> {
                try (var admin = Admin.create(settings("admin."))) {
                    admin.deleteTopics(List.of(topic())).all().get();
                }
            }
            case "touch" -> touch(producer()).close();
            case "write" -> {
                return write();
            }
            case "transact" -> {
                return transact();
            }
            case "backlog" -> {
                return readBacklog();
            }
            default -> throw new IllegalArgumentException("unknown order " + order);
        }
        return report(0, System.nanoTime() - start);
    }

    /** Returns once every partition has a leader that answers. */
    private void create() throws Exception {
        var config = new HashMap<>(Map.of("min.insync.replicas", "2"));
        prefixed("topic.", config);
        try (var admin = Admin.create(settings("admin.")); var consumer = consumer(topic())) {
            int count = Math.min(partitions(), CREATED_AT_ONCE);
            admin.createTopics(List.of(new NewTopic(topic(), count, (short) 3).configs(config))).all().get();
            while (count < partitions()) {
                count = Math.min(partitions(), count + CREATED_AT_ONCE);
                admin.createPartitions(Map.of(topic(), NewPartitions.increaseTo(count))).all().get();
            }
            consumer.endOffsets(consumer.assignment(), Duration.ofNanos(PATIENCE_NANOS));
        }
    }

    /** Has one record acknowledged in each partition, or with "every" in one of so many. */
    private KafkaProducer<byte[], byte[]> touch(KafkaProducer<byte[], byte[]> producer) throws Exception {
        int step = Integer.parseInt(order.getOrDefault("every", "1"));
        var sent = IntStream.iterate(0, index -> index < partitions(), index -> index + step)
                .mapToObj(index -> producer.send(new ProducerRecord<>(topic(), index, null, new byte[8])));
        for (var receipt : sent.toList()) {
            receipt.get();
        }
        return producer;
    }

    /**
     * Produces for a time, while "consume" consumers each read it all. The time runs until the last record has arrived.
     * With "announce", an empty report says when the work begins.
     */
    private String write() throws Exception {
        var producers = IntStream.range(0, (int) number("producers")).mapToObj(index -> producer()).toList();
        // Connecting, and the start of replication, are not part of the work.
        for (var producer : producers) {
            touch(producer);
        }
        int readers = Integer.parseInt(order.getOrDefault("consume", "0"));
        var consumers = IntStream.range(0, readers).mapToObj(index -> consumerAtEnd(readers > 1)).toList();
        if (order.containsKey("announce")) {
            System.out.println(report(0, 0));
        }
        long start = System.nanoTime();
        var lastAcknowledged = new AtomicLongArray(partitions());
        long deadline = start + duration();
        BooleanSupplier isOver = () -> System.nanoTime() - deadline >= 0;
        List<Future<?>> writing = new ArrayList<>();
        producers.forEach(it -> writing.add(THREADS.submit(() -> produce(it, start, isOver, lastAcknowledged))));
        List<Future<Long>> reading = consumers.stream().map(it -> THREADS.submit(() -> consume(it))).toList();
        for (var writer : writing) {
            writer.get();
        }
        expected = acknowledged.getTotalCount();
        long end = System.nanoTime();
        for (var reader : reading) {
            end = Math.max(end, reader.get());
        }
        producers.forEach(KafkaProducer::close);
        consumers.forEach(KafkaConsumer::close);
        return report(expected, end - start);
    }

    /** A consumer that has a group of its own commits as it goes, and has found its coordinator already. */
    private KafkaConsumer<byte[], byte[]> consumerAtEnd(boolean hasGroup) {
        if (hasGroup) {
            order.put("consumer.group.id", UUID.randomUUID().toString());
        }
        var consumer = consumer(topic());
        consumer.seekToEnd(List.of());
        consumer.assignment().forEach(consumer::position);
        if (hasGroup) {
            consumer.commitSync();
        }
        return consumer;
    }

    /** Each value begins with the time at which it was due. Without a rate that is when it is sent. */
    private Void produce(
            KafkaProducer<byte[], byte[]> producer, long start, BooleanSupplier isOver, AtomicLongArray last)
            throws Exception {
        var random = new Random();
        int size = (int) number("size");
        long duration = duration();
        double interval = order.containsKey("rate") ? 1e9 * number("producers") / number("rate") : 0;
        boolean isKeyed = order.containsKey("keyed");
        boolean isDealt = order.containsKey("dealt");
        int partitions = partitions();
        boolean waits = order.containsKey("serial");
        String topic = topic();
        for (long count = 0; !isOver.getAsBoolean(); count++) {
            long due = interval > 0 ? start + (long) (count * interval) : System.nanoTime();
            while (due > System.nanoTime()) {
                LockSupport.parkNanos(due - System.nanoTime());
            }
            int from = random.nextInt(NOISE.length - size);
            byte[] value = ByteBuffer.wrap(Arrays.copyOfRange(NOISE, from, from + size)).putLong(due).array();
            byte[] key = isKeyed ? ByteBuffer.allocate(4).putInt(from).array() : null;
            Integer partition = isDealt ? Integer.valueOf((int) (count % partitions)) : null;
            var receipt = producer.send(new ProducerRecord<>(topic, partition, key, value), (stored, error) -> {
                if (error != null) {
                    failure.set(error);
                    return;
                }
                long now = System.nanoTime();
                acknowledged.recordValue((now - due) / 1000);
                long waitingSince = Math.max(due, last.getAndSet(stored.partition(), now));
                longestGap.accumulateAndGet(now - waitingSince, Math::max);
                if (now - start < duration) {
                    tenths.incrementAndGet((int) ((now - start) * 10 / duration));
                }
            });
            if (waits) {
                receipt.get();
            }
        }
        producer.flush();
        if (failure.get() != null) {
            throw failure.get();
        }
        return null;
    }

    /** Each producer commits one transaction after another, and a consumer reads what is committed. */
    private String transact() throws Exception {
        List<KafkaProducer<byte[], byte[]>> producers = new ArrayList<>();
        while (producers.size() < number("producers")) {
            order.put("producer.transactional.id", UUID.randomUUID().toString());
            var producer = producer();
            producer.initTransactions();
            producer.beginTransaction();
            touch(producer).abortTransaction();
            producers.add(producer);
        }
        order.put("consumer.isolation.level", "read_committed");
        try (var consumer = consumer(topic())) {
            consumer.seekToBeginning(List.of());
            consumer.assignment().forEach(consumer::position);
            long start = System.nanoTime();
            var writing = producers.stream().map(it -> THREADS.submit(() -> commitUntil(it, start + duration()))).toList();
            Future<Long> reading = THREADS.submit(() -> consume(consumer));
            for (var writer : writing) {
                writer.get();
            }
            expected = acknowledged.getTotalCount() * number("records");
            long end = Math.max(System.nanoTime(), reading.get());
            producers.forEach(KafkaProducer::close);
            return report(expected, end - start);
        }
    }

    /** The records go to "spread" neighbouring partitions. The commit's time includes storing them. */
    private Void commitUntil(KafkaProducer<byte[], byte[]> producer, long deadline) {
        var random = new Random();
        int size = (int) number("size");
        while (System.nanoTime() - deadline < 0) {
            int first = random.nextInt(partitions());
            producer.beginTransaction();
            for (int index = 0; index < number("records"); index++) {
                int from = random.nextInt(NOISE.length - size);
                var value = ByteBuffer.wrap(Arrays.copyOfRange(NOISE, from, from + size)).putLong(System.nanoTime());
                int partition = (int) (first + index % number("spread")) % partitions();
                producer.send(new ProducerRecord<>(topic(), partition, null, value.array()));
            }
            long asked = System.nanoTime();
            producer.commitTransaction();
            acknowledged.recordValue((System.nanoTime() - asked) / 1000);
        }
        return null;
    }

    /** Reads as many records as are expected, and returns when the last came. More or fewer is a failure. */
    private long consume(KafkaConsumer<byte[], byte[]> consumer) {
        long count = 0;
        long last = System.nanoTime();
        while (count < expected && System.nanoTime() - last < PATIENCE_NANOS) {
            var records = consumer.poll(Duration.ofMillis(100));
            last = records.isEmpty() ? last : System.nanoTime();
            for (ConsumerRecord<byte[], byte[]> record : records) {
                endToEnd.recordValue((last - ByteBuffer.wrap(record.value()).getLong()) / 1000);
            }
            count += records.count();
        }
        if (count != expected) {
            throw new IllegalStateException(expected + " records were acknowledged, and " + count + " were read");
        }
        return last;
    }

    /** Reads all of the topic "backlog" while it writes. It reports the reader's rate and the writer's latency. */
    private String readBacklog() throws Exception {
        var reader = new Load("servers=" + order.get("servers") + " partitions=1");
        try (var consumer = reader.consumer(order.get("backlog")); var producer = producer()) {
            touch(producer);
            consumer.seekToBeginning(List.of());
            reader.expected = consumer.endOffsets(consumer.assignment()).values().iterator().next();
            long start = System.nanoTime();
            Future<Long> reading = THREADS.submit(() -> reader.consume(consumer));
            produce(producer, start, reading::isDone, new AtomicLongArray(partitions()));
            return report(reader.expected, reading.get() - start);
        }
    }

    private String report(long records, long nanoseconds) {
        return String.format(
                Locale.ROOT,
                "{\"records\":%d,\"seconds\":%f,\"ack_latency_ms\":%s,\"end_to_end_latency_ms\":%s,"
                        + "\"longest_wait_ms\":%f,\"tenths\":%s}",
                records,
                nanoseconds / 1e9,
                percentiles(acknowledged),
                percentiles(endToEnd),
                longestGap.get() / 1e6,
                tenths);
    }

    private static String percentiles(Histogram micros) {
        return micros.getTotalCount() == 0 ? "null" : String.format(
                Locale.ROOT,
                "{\"p50\":%f,\"p99\":%f,\"p999\":%f}",
                micros.getValueAtPercentile(50) / 1e3,
                micros.getValueAtPercentile(99) / 1e3,
                micros.getValueAtPercentile(99.9) / 1e3);
    }

    /** The client's defaults are acks=all, idempotence and no compression. */
    private KafkaProducer<byte[], byte[]> producer() {
        return new KafkaProducer<>(settings("producer."), new ByteArraySerializer(), new ByteArraySerializer());
    }

    private KafkaConsumer<byte[], byte[]> consumer(String topic) {
        var settings = settings("consumer.");
        settings.put("allow.auto.create.topics", "false");
        var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        consumer.assign(IntStream.range(0, partitions()).mapToObj(index -> new TopicPartition(topic, index)).toList());
        return consumer;
    }

    private Map<String, Object> settings(String prefix) {
        var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", order.get("servers")));
        prefixed(prefix, settings);
        return settings;
    }

    private void prefixed(String prefix, Map<String, ? super String> into) {
        order.forEach((key, value) -> {
            if (key.startsWith(prefix)) {
                into.put(key.substring(prefix.length()), value);
            }
        });
    }

    private String topic() {
        return order.get("topic");
    }

    private int partitions() {
        return (int) number("partitions");
    }

    private long duration() {
        return TimeUnit.MILLISECONDS.toNanos(number("milliseconds"));
    }

    private long number(String key) {
        return Long.parseLong(order.get(key));
    }
}
