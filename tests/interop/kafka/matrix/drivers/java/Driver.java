import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;

/** The driver of every version of the Java client. ../../README.md describes its commands. */
public final class Driver {
    private Driver() {}

    public static void main(String[] arguments) throws IOException {
        var calls = new HashMap<Integer, Call>();
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            var call = new Call(Call.JSON.readTree(line));
            if (call.text("command").equals("stop")) {
                calls.get(call.number("id")).running = false;
            } else {
                calls.put(call.number("id"), call);
                new Thread(() -> answer(call, Map.of("bootstrap.servers", arguments[0]))).start();
            }
        }
        System.exit(0);
    }

    private static String version() throws IOException {
        var build = new Properties();
        try (var file = Driver.class.getResourceAsStream("/kafka/kafka-version.properties")) {
            build.load(file);
        }
        return build.getProperty("version");
    }

    private static void answer(Call call, Map<String, Object> settings) {
        try {
            var records = new Records(call, settings);
            Object result = null;
            switch (call.text("command")) {
                case "version" -> result = version();
                case "produce" -> records.produce();
                case "consume" -> records.consume();
                case "read" -> records.read();
                case "relay" -> records.relay();
                default -> result = Administration.answer(call, settings);
            }
            System.out.println(call.event("done").set("result", Call.JSON.valueToTree(result)).toString());
        } catch (Exception | LinkageError error) {
            error.printStackTrace();
            System.out.println(call.event("failed").put("error", error.toString()));
        }
    }
}
