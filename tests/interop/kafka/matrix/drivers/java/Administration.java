import java.util.Arrays;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.DescribeTopicsResult;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.TopicDescription;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.KafkaFuture;
import org.apache.kafka.common.config.ConfigResource;

/** The commands that administer topics and groups. */
final class Administration {
    private static final short REPLICAS = 3;

    private Administration() {}

    static Object answer(Call call, Map<String, Object> settings) throws Exception {
        String topic = call.text("topic"), group = call.text("group"), name = call.text("name");
        var resource = new ConfigResource(ConfigResource.Type.TOPIC, topic);
        try (var admin = Admin.create(settings)) {
            return switch (call.text("command")) {
                case "create_topic" -> {
                    var wanted = new NewTopic(topic, call.number("partitions"), REPLICAS);
                    yield admin.createTopics(List.of(wanted.configs(Map.of(name, call.text("value"))))).all().get();
                }
                case "list_topics" -> admin.listTopics().names().get();
                case "count_partitions" ->
                    description(admin.describeTopics(List.of(topic)), topic).partitions().size();
                case "add_partitions" -> {
                    var wanted = NewPartitions.increaseTo(call.number("partitions"));
                    yield admin.createPartitions(Map.of(topic, wanted)).all().get();
                }
                case "get_setting" ->
                    admin.describeConfigs(List.of(resource)).all().get().get(resource).get(name).value();
                case "set_setting" -> {
                    var change = new AlterConfigOp(new ConfigEntry(name, call.text("value")), AlterConfigOp.OpType.SET);
                    yield admin.incrementalAlterConfigs(Map.of(resource, List.of(change))).all().get();
                }
                case "delete_topic" -> admin.deleteTopics(List.of(topic)).all().get();
                case "list_groups" ->
                    admin.listConsumerGroups().all().get().stream().map(each -> each.groupId()).toList();
                case "describe_group" -> {
                    var found = admin.describeConsumerGroups(List.of(group)).all().get().get(group);
                    yield Map.of("state", found.state().toString(), "members", found.members().size());
                }
                case "group_offset" -> {
                    var offsets = admin.listConsumerGroupOffsets(group).partitionsToOffsetAndMetadata().get();
                    yield offsets.get(call.firstPartition()).offset();
                }
                case "rewind_group" -> {
                    var start = Map.of(call.firstPartition(), new OffsetAndMetadata(0));
                    yield admin.alterConsumerGroupOffsets(group, start).all().get();
                }
                case "delete_group" -> admin.deleteConsumerGroups(List.of(group)).all().get();
                default -> throw new IllegalArgumentException("no command " + call.text("command"));
            };
        }
    }

    /** Version 3.1 renamed `all`, and 4.0 dropped the old name. */
    private static TopicDescription description(DescribeTopicsResult result, String topic) throws Exception {
        var type = DescribeTopicsResult.class;
        var renamed = Arrays.stream(type.getMethods()).anyMatch(method -> method.getName().equals("allTopicNames"));
        var all = (KafkaFuture<?>) type.getMethod(renamed ? "allTopicNames" : "all").invoke(result);
        return (TopicDescription) ((Map<?, ?>) all.get()).get(topic);
    }
}
