package millrace.interop;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.net.HttpURLConnection;
import java.net.Proxy;
import java.net.URI;
import java.util.Set;

/** The cluster under test, which pytest owns. */
final class Cluster {
    static final String BOOTSTRAP = System.getProperty("bootstrap");
    static final boolean IS_MILLRACE = "millrace".equals(System.getProperty("broker"));
    static final Set<Integer> NODES = Set.of(1, 2, 3);

    private Cluster() {}

    static void kill(int node) throws Exception {
        request("kill/" + node);
    }

    static void stop(int node) throws Exception {
        request("stop/" + node);
    }

    /** Restarts the nodes that are down, and returns once every replica is in sync. */
    static void heal() throws Exception {
        request("heal");
    }

    private static void request(String action) throws Exception {
        URI uri = URI.create(System.getProperty("control") + "/" + action);
        HttpURLConnection connection = (HttpURLConnection) uri.toURL().openConnection(Proxy.NO_PROXY);
        connection.setRequestMethod("POST");
        assertEquals(204, connection.getResponseCode(), action + ": " + connection.getResponseMessage());
    }
}
