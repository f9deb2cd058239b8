import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicIntegerArray;
import java.util.concurrent.atomic.AtomicReference;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Uses one feature at a time through Kafka's Java client, with that client's defaults.
 *
 * <p>Each line of input is an order of KEY=VALUE words, and is answered with the seconds that it took. Any failure ends
 * the program.
 */
public final class Features {
    private static final Duration POLL = Duration.ofMillis(50);
    private static final int TRANSACTIONS = 9;

    private final Map<String, String> order = new HashMap<>();

    private interface Work {
        void run() throws Exception;
    }

    private Features(String line) {
        for (String word : line.split(" ")) {
            String[] pair = word.split("=", 2);
            order.put(pair[0], pair[1]);
        }
    }

    public static void main(String[] arguments) {
        try (var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8))) {
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                System.out.printf(Locale.ROOT, "{\"records\":0,\"seconds\":%f}%n", new Features(line).obey());
            }
            System.exit(0);
        } catch (Exception error) {
            error.printStackTrace();
            System.exit(1);
        }
    }

    private static double time(Work work) throws Exception {
        long start = System.nanoTime();
        work.run();
        return (System.nanoTime() - start) / 1e9;
    }

    private double obey() throws Exception {
        return switch (order.get("do")) {
            case "write" -> write();
            case "read" -> read();
            case "transact" -> transact();
            case "commit" -> commit();
            case "settle" -> settle();
            default -> {
                try (var admin = Admin.create(settings("default.api.timeout.ms", "300000"))) {
                    admin.describeCluster().nodes().get();
                    yield time(() -> administer(admin));
                }
            }
        };
    }

    private void administer(Admin admin) throws Exception {
        switch (order.get("do")) {
            case "create" -> admin.createTopics(names().stream().map(it -> new NewTopic(it, 1, (short) 3)).toList())
                    .all()
                    .get();
            case "delete" -> admin.deleteTopics(names()).all().get();
            case "grow" -> admin.createPartitions(Map.of(topic(), NewPartitions.increaseTo(number("partitions"))))
                    .all()
                    .get();
            case "describe" -> admin.describeTopics(List.of(topic())).allTopicNames().get();
            case "topics" -> admin.listTopics().names().get();
            case "groups" -> admin.listGroups().all().get();
            case "transactions" -> admin.listTransactions().all().get();
            case "survey" -> {
                var names = admin.listTopics().names().get();
                admin.describeTopics(names).allTopicNames().get();
                var resources = names.stream().map(it -> new ConfigResource(ConfigResource.Type.TOPIC, it));
                admin.describeConfigs(resources.toList()).all().get();
            }
            case "lag" -> {
                var committed = admin.listConsumerGroupOffsets(order.get("group")).partitionsToOffsetAndMetadata();
                var partitions = committed.get().keySet().stream();
                admin.listOffsets(partitions.collect(Collectors.toMap(it -> it, it -> OffsetSpec.latest()))).all().get();
            }
            default -> throw new IllegalArgumentException("unknown order " + order);
        }
    }

    private double write() throws Exception {
        var failure = new AtomicReference<Exception>();
        try (var producer = producer("compression.type", order.get("codec"));
                var lines = Files.lines(Path.of(order.get("file")))) {
            return time(() -> {
                lines.map(line -> line.split("\t")).forEach(pair -> producer.send(
                        new ProducerRecord<>(topic(), pair[0], pair[1]),
                        (stored, error) -> failure.compareAndSet(null, error)));
                producer.flush();
                if (failure.get() != null) {
                    throw failure.get();
                }
            });
        }
    }

    private double read() throws Exception {
        try (var consumer = consumer("auto.offset.reset", "earliest")) {
            return time(() -> {
                consumer.assign(partitions(consumer));
                for (int left = number("records"); left > 0; ) {
                    left -= consumer.poll(POLL).count();
                }
            });
        }
    }

    /** The median of several transactions, each with a record for every partition. */
    private double transact() throws Exception {
        try (var producer = producer("transactional.id", "java")) {
            producer.initTransactions();
            var partitions = producer.partitionsFor(topic());
            double[] times = new double[TRANSACTIONS];
            for (int round = 0; round < TRANSACTIONS; round++) {
                times[round] = time(() -> {
                    producer.beginTransaction();
                    partitions.forEach(it -> producer.send(new ProducerRecord<>(topic(), it.partition(), null, "entry")));
                    producer.commitTransaction();
                });
            }
            Arrays.sort(times);
            return times[TRANSACTIONS / 2];
        }
    }

    /** The first commit finds the coordinator, and the second is timed. */
    private double commit() throws Exception {
        try (var consumer = consumer("group.id", order.get("group"))) {
            var offsets = partitions(consumer).stream().collect(Collectors.toMap(it -> it, it -> new OffsetAndMetadata(0)));
            consumer.commitSync(offsets);
            return time(() -> consumer.commitSync(offsets));
        }
    }

    /** From when the members subscribe until each has an equal share. */
    private double settle() throws Exception {
        String protocol = order.get("protocol");
        var consumers = IntStream.range(0, number("members"))
                .mapToObj(index -> consumer("group.id", protocol, "group.protocol", protocol))
                .toList();
        int share = partitions(consumers.get(0)).size() / consumers.size();
        var counts = new AtomicIntegerArray(consumers.size());
        var settled = new CompletableFuture<Void>();
        var threads = IntStream.range(0, consumers.size()).mapToObj(index -> new Thread(() -> {
            try (var consumer = consumers.get(index)) {
                consumer.subscribe(List.of(topic()));
                while (!settled.isDone()) {
                    consumer.poll(POLL);
                    counts.set(index, consumer.assignment().size());
                    if (IntStream.range(0, counts.length()).allMatch(it -> counts.get(it) == share)) {
                        settled.complete(null);
                    }
                }
            } catch (RuntimeException error) {
                settled.completeExceptionally(error);
            }
        })).toList();
        double seconds = time(() -> {
            threads.forEach(Thread::start);
            settled.get();
        });
        for (var thread : threads) {
            thread.join();
        }
        return seconds;
    }

    private List<TopicPartition> partitions(KafkaConsumer<String, String> consumer) {
        return consumer.partitionsFor(topic()).stream().map(it -> new TopicPartition(topic(), it.partition())).toList();
    }

    private KafkaProducer<String, String> producer(String... pairs) {
        return new KafkaProducer<>(settings(pairs), new StringSerializer(), new StringSerializer());
    }

    private KafkaConsumer<String, String> consumer(String... pairs) {
        return new KafkaConsumer<>(settings(pairs), new StringDeserializer(), new StringDeserializer());
    }

    /** The cluster's addresses and login, and then these names and values in turn. */
    private Map<String, Object> settings(String... pairs) {
        var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", order.get("servers")));
        if (order.containsKey("ca")) {
            settings.putAll(Map.of(
                    "security.protocol", "SASL_SSL",
                    "ssl.truststore.type", "PEM",
                    "ssl.truststore.location", order.get("ca"),
                    "sasl.mechanism", "SCRAM-SHA-256",
                    "sasl.jaas.config", "org.apache.kafka.common.security.scram.ScramLoginModule required"
                            + " username=\"admin\" password=\"" + order.get("password") + "\";"));
        }
        for (int index = 0; index < pairs.length; index += 2) {
            settings.put(pairs[index], pairs[index + 1]);
        }
        return settings;
    }

    private List<String> names() {
        return IntStream.range(0, number("topics")).mapToObj(index -> "kafka-" + index).toList();
    }

    private String topic() {
        return order.get("topic");
    }

    private int number(String key) {
        return Integer.parseInt(order.get(key));
    }
}
