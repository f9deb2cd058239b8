package millrace.interop;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.time.Duration;
import java.util.Objects;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.common.errors.RetriableException;

/** Waits for conditions. The deadline only turns a hang into a failure. */
final class Await {
    static final Duration PATIENCE = Duration.ofSeconds(60);

    private Await() {}

    static void awaitEqual(String what, Object expected, Callable<?> observation) throws Exception {
        long deadline = System.nanoTime() + PATIENCE.toNanos();
        Object actual = observe(observation);
        while (!Objects.equals(expected, actual) && System.nanoTime() < deadline) {
            Thread.sleep(50);
            actual = observe(observation);
        }
        assertEquals(expected, actual, "gave up on " + what);
    }

    static void awaitTrue(String what, Callable<Boolean> condition) throws Exception {
        awaitEqual(what, true, condition);
    }

    /** A Kafka broker that has not heard of a change yet answers with a retriable error. */
    private static Object observe(Callable<?> observation) throws Exception {
        try {
            return observation.call();
        } catch (ExecutionException failure) {
            if (failure.getCause() instanceof RetriableException cause) {
                return cause;
            }
            throw failure;
        }
    }
}
