import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.TopicPartition;

/** One command from the runner, and the events that answer it. */
final class Call {
    static final ObjectMapper JSON = new ObjectMapper();

    final JsonNode arguments;
    volatile boolean running = true;

    Call(JsonNode arguments) {
        this.arguments = arguments;
    }

    String text(String name) {
        return arguments.path(name).asText();
    }

    int number(String name) {
        return arguments.path(name).asInt();
    }

    TopicPartition firstPartition() {
        return new TopicPartition(text("topic"), 0);
    }

    ObjectNode event(String name) {
        return JSON.createObjectNode().put("id", number("id")).put("event", name);
    }

    void deliver(ConsumerRecord<String, String> record) {
        System.out.println(event("record")
            .put("partition", record.partition())
            .put("offset", record.offset())
            .put("key", record.key())
            .put("value", record.value()));
    }
}
