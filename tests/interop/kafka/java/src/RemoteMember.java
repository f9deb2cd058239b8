package millrace.interop;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.PrintStream;
import java.lang.management.ManagementFactory;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Scanner;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.GroupProtocol;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;

/** A consumer in a process of its own, which can be killed or frozen. It acts only when it is asked to. */
final class RemoteMember {
    private final Process process;
    private final PrintStream requests;
    private final BufferedReader answers;

    RemoteMember(Group group, GroupProtocol protocol, Topic topic) throws IOException {
        List<String> command = new ArrayList<>();
        command.add(Path.of(System.getProperty("java.home"), "bin", "java").toString());
        command.addAll(ManagementFactory.getRuntimeMXBean().getInputArguments());
        command.addAll(List.of("-cp", System.getProperty("java.class.path"), Program.class.getName()));
        command.addAll(List.of(group.name, protocol.name(), topic.name));
        process = new ProcessBuilder(command).redirectError(ProcessBuilder.Redirect.INHERIT).start();
        requests = new PrintStream(process.getOutputStream(), true, UTF_8);
        answers = process.inputReader(UTF_8);
    }

    /** Returns the next record's value. */
    String read() throws IOException {
        return ask("read");
    }

    /** Commits what it has read. Returns "committed", or the name of the exception. */
    String commit() throws IOException {
        return ask("commit");
    }

    /** Polls until partitions are taken from it. Returns "revoked" or "lost". */
    String awaitRelease() throws IOException {
        return ask("await release");
    }

    void signal(String name) throws Exception {
        assertEquals(0, new ProcessBuilder("sh", "-c", "kill -" + name + " " + process.pid()).start().waitFor());
    }

    void kill() throws InterruptedException {
        process.destroyForcibly().waitFor();
    }

    private String ask(String request) throws IOException {
        requests.println(request);
        return answers.readLine();
    }

    static final class Program implements ConsumerRebalanceListener {
        private final Consumer<byte[], byte[]> consumer;
        private final Map<TopicPartition, OffsetAndMetadata> read = new HashMap<>();
        private String release;

        private Program(Consumer<byte[], byte[]> consumer) {
            this.consumer = consumer;
        }

        public static void main(String[] arguments) {
            GroupProtocol protocol = GroupProtocol.valueOf(arguments[1]);
            Map<String, Object> settings = new HashMap<>(Map.of("max.poll.records", 1));
            if (protocol == GroupProtocol.CLASSIC) {
                settings.put("session.timeout.ms", 6000);
            }
            Program program = new Program(Group.consumer(arguments[0], protocol, settings));
            program.consumer.subscribe(List.of(arguments[2]), program);
            for (Scanner input = new Scanner(System.in, UTF_8); input.hasNextLine(); ) {
                System.out.println(program.answer(input.nextLine()));
            }
        }

        private String answer(String request) {
            long deadline = System.nanoTime() + Await.PATIENCE.toNanos();
            if (request.equals("commit")) {
                return commit();
            }
            while (System.nanoTime() < deadline) {
                var records = consumer.poll(Duration.ofMillis(100));
                read.putAll(records.nextOffsets());
                if (request.equals("read") && !records.isEmpty()) {
                    return new String(records.iterator().next().value(), UTF_8);
                }
                if (request.equals("await release") && release != null) {
                    return release;
                }
            }
            return "gave up";
        }

        private String commit() {
            try {
                consumer.commitSync(read);
                return "committed";
            } catch (KafkaException refusal) {
                return refusal.getClass().getSimpleName();
            }
        }

        @Override
        public void onPartitionsAssigned(Collection<TopicPartition> partitions) {}

        @Override
        public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
            release = "revoked";
        }

        @Override
        public void onPartitionsLost(Collection<TopicPartition> partitions) {
            release = "lost";
        }
    }
}
