package millrace.interop;

import static java.util.stream.Collectors.toMap;
import static millrace.interop.Await.awaitEqual;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.AlterConfigOp.OpType;
import org.apache.kafka.clients.admin.AlterConfigsOptions;
import org.apache.kafka.clients.admin.Config;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.InvalidConfigurationException;
import org.apache.kafka.common.errors.UnknownTopicOrPartitionException;
import org.junit.jupiter.api.Test;

/** The admin requests about settings. */
class SettingsAdminTest extends Scenario {
    @Test
    void aTopicShowsItsOwnSettingsApartFromTheDefaults() throws Exception {
        Map<String, String> settings = Map.of(
                "min.insync.replicas", "2",
                "segment.bytes", "10485760",
                "retention.ms", "3600000",
                "max.message.bytes", "5000",
                "message.timestamp.after.max.ms", "60000",
                "local.retention.ms", "-2",
                "cleanup.policy", "delete,compact",
                "compression.type", "lz4");
        Topic topic = topic(1, settings);
        awaitEqual("the settings", settings, () -> overrides(topic));

        ConfigEntry type = describe(resource(topic.name)).get("message.timestamp.type");
        assertEquals("CreateTime", type.value());
        assertTrue(type.isDefault());
    }

    @Test
    void settingsAreSetAndDeletedOneByOne() throws Exception {
        Topic topic = topic(1, Map.of("retention.ms", "3600000"));
        alter(topic, OpType.SET, "max.message.bytes", "5000").get();
        awaitEqual("both", Map.of("retention.ms", "3600000", "max.message.bytes", "5000"), () -> overrides(topic));
        alter(topic, OpType.DELETE, "retention.ms", null).get();
        awaitEqual("the other", Map.of("max.message.bytes", "5000"), () -> overrides(topic));
    }

    @Test
    void aListIsAppendedToAndSubtractedFrom() throws Exception {
        Topic topic = topic(1);
        alter(topic, OpType.APPEND, "cleanup.policy", "compact").get();
        awaitEqual("both policies", Set.of("compact", "delete"), () -> Set.of(
                describe(resource(topic.name)).get("cleanup.policy").value().split(",")));
        alter(topic, OpType.SUBTRACT, "cleanup.policy", "compact").get();
        awaitEqual("one policy", Map.of("cleanup.policy", "delete"), () -> overrides(topic));
    }

    @Test
    void refusedAndValidatedChangesLeaveNoTrace() throws Exception {
        Topic topic = topic(1);
        assertFails(InvalidConfigurationException.class, alter(topic, OpType.SET, "colour", "red"));
        assertFails(InvalidConfigurationException.class, alter(topic, OpType.SET, "retention.ms", "soon"));
        var validation = new AlterConfigsOptions().validateOnly(true);
        admin.incrementalAlterConfigs(change(topic, OpType.SET, "retention.ms", "9000"), validation).all().get();

        alter(topic, OpType.SET, "max.message.bytes", "5000").get();
        awaitEqual("the last change alone", Map.of("max.message.bytes", "5000"), () -> overrides(topic));
    }

    @Test
    void aMissingTopicHasNoSettings() {
        assertFails(
                UnknownTopicOrPartitionException.class,
                admin.describeConfigs(List.of(resource(unique("absent")))).all());
    }

    @Test
    void aNodeShowsItsSettings() throws Exception {
        Config settings = describe(new ConfigResource(ConfigResource.Type.BROKER, "2"));
        assertEquals("1", settings.get("num.partitions").value());
        assertEquals("3", settings.get("default.replication.factor").value());
        assertEquals("true", settings.get("auto.create.topics.enable").value());
    }

    @Test
    void aSettingThatNeedsRemoteStorageIsRefused() throws Exception {
        assertFails(InvalidConfigurationException.class, alter(topic(1), OpType.SET, "remote.storage.enable", "true"));
    }

    private static ConfigResource resource(String topic) {
        return new ConfigResource(ConfigResource.Type.TOPIC, topic);
    }

    private static Map<ConfigResource, Collection<AlterConfigOp>> change(
            Topic topic, OpType operation, String name, String value) {
        return Map.of(resource(topic.name), List.of(new AlterConfigOp(new ConfigEntry(name, value), operation)));
    }

    private Future<Void> alter(Topic topic, OpType operation, String name, String value) {
        return admin.incrementalAlterConfigs(change(topic, operation, name, value)).all();
    }

    private Config describe(ConfigResource resource) throws Exception {
        return admin.describeConfigs(List.of(resource)).all().get().get(resource);
    }

    private Map<String, String> overrides(Topic topic) throws Exception {
        return describe(resource(topic.name)).entries().stream()
                .filter(entry -> entry.source() == ConfigEntry.ConfigSource.DYNAMIC_TOPIC_CONFIG)
                .collect(toMap(ConfigEntry::name, ConfigEntry::value));
    }
}
