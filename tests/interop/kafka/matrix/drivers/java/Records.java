import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** The commands that write and read records. */
record Records(Call call, Map<String, Object> common) {
    private static final Duration POLL = Duration.ofMillis(200);

    void produce() throws Exception {
        var records = new ArrayList<ProducerRecord<String, String>>();
        for (var each : call.arguments.get("records")) {
            records.add(new ProducerRecord<>(call.text("topic"), each.get("key").asText(), each.get("value").asText()));
        }
        try (var producer = producer(Map.of())) {
            send(producer, records);
        }
    }

    void consume() {
        try (var consumer = consumer(Map.of("group.id", call.text("group")))) {
            consumer.subscribe(List.of(call.text("topic")));
            while (call.running) {
                consumer.poll(POLL).forEach(call::deliver);
            }
        }
    }

    void read() {
        var partition = call.firstPartition();
        try (var consumer = consumer(Map.of("isolation.level", "read_committed"))) {
            consumer.assign(List.of(partition));
            if (call.arguments.has("time")) {
                var found = consumer.offsetsForTimes(Map.of(partition, call.arguments.get("time").asLong()));
                consumer.seek(partition, found.get(partition).offset());
            }
            long end = consumer.endOffsets(List.of(partition)).get(partition);
            while (call.running) {
                consumer.poll(POLL).forEach(call::deliver);
                if (consumer.position(partition) >= end) {
                    System.out.println(call.event("end"));
                }
            }
        }
    }

    void relay() throws Exception {
        var group = call.text("group");
        var producer = producer(Map.of("transactional.id", group));
        producer.initTransactions();
        try (var consumer = consumer(
                Map.of("group.id", group, "isolation.level", "read_committed", "enable.auto.commit", false))) {
            consumer.subscribe(List.of(call.text("topic")));
            var input = new ArrayList<ConsumerRecord<String, String>>();
            while (input.size() < call.number("count") && call.running) {
                consumer.poll(POLL).forEach(input::add);
            }
            producer.beginTransaction();
            var copies = input.stream().map(r -> new ProducerRecord<>(call.text("output"), r.key(), r.value()));
            send(producer, copies.toList());
            var next = new OffsetAndMetadata(input.get(input.size() - 1).offset() + 1);
            producer.sendOffsetsToTransaction(Map.of(call.firstPartition(), next), consumer.groupMetadata());
            switch (call.text("ending")) {
                case "commit" -> producer.commitTransaction();
                case "abort" -> producer.abortTransaction();
                default -> {
                    // Closing the producer would abort the transaction.
                    return;
                }
            }
        }
        producer.close();
    }

    private static void send(KafkaProducer<String, String> producer, List<ProducerRecord<String, String>> records)
            throws Exception {
        List<Future<RecordMetadata>> acknowledgements = records.stream().map(producer::send).toList();
        for (var acknowledgement : acknowledgements) {
            acknowledgement.get();
        }
    }

    private KafkaProducer<String, String> producer(Map<String, Object> extra) {
        return new KafkaProducer<>(settings(extra), new StringSerializer(), new StringSerializer());
    }

    private KafkaConsumer<String, String> consumer(Map<String, Object> extra) {
        var settings = settings(extra);
        settings.put("auto.offset.reset", "earliest");
        return new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
    }

    private Map<String, Object> settings(Map<String, Object> extra) {
        var settings = new HashMap<>(common);
        settings.putAll(extra);
        return settings;
    }
}
