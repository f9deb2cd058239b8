package millrace.interop;

import static java.util.stream.Collectors.toSet;
import static millrace.interop.Await.awaitEqual;
import static millrace.interop.Await.awaitTrue;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.Future;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.CreatePartitionsOptions;
import org.apache.kafka.clients.admin.CreateTopicsOptions;
import org.apache.kafka.clients.admin.CreateTopicsResult;
import org.apache.kafka.clients.admin.DescribeClusterResult;
import org.apache.kafka.clients.admin.DescribeTopicsOptions;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.TopicDescription;
import org.apache.kafka.common.TopicCollection;
import org.apache.kafka.common.TopicPartitionInfo;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.common.errors.InvalidConfigurationException;
import org.apache.kafka.common.errors.InvalidPartitionsException;
import org.apache.kafka.common.errors.InvalidReplicaAssignmentException;
import org.apache.kafka.common.errors.InvalidReplicationFactorException;
import org.apache.kafka.common.errors.InvalidTopicException;
import org.apache.kafka.common.errors.TopicExistsException;
import org.apache.kafka.common.errors.UnknownTopicIdException;
import org.apache.kafka.common.errors.UnknownTopicOrPartitionException;
import org.junit.jupiter.api.Test;

/** The admin requests about the cluster and its topics. */
class TopicAdminTest extends Scenario {
    @Test
    void theClusterIsDescribed() throws Exception {
        DescribeClusterResult cluster = admin.describeCluster();
        assertEquals(
                Set.of(Cluster.BOOTSTRAP.split(",")),
                cluster.nodes().get().stream().map(node -> node.host() + ":" + node.port()).collect(toSet()));
        assertTrue(Cluster.NODES.contains(cluster.controller().get().id()));
        assertFalse(cluster.clusterId().get().isEmpty());
    }

    @Test
    void creatingATopicReportsItsDefaultsAndItsId() throws Exception {
        String name = unique("topic");
        NewTopic request = new NewTopic(name, Optional.empty(), Optional.empty())
                .configs(Map.of("retention.ms", "9000"));
        CreateTopicsResult created = admin.createTopics(List.of(request));
        assertEquals(1, created.numPartitions(name).get());
        assertEquals(3, created.replicationFactor(name).get());
        assertEquals("9000", created.config(name).get().get("retention.ms").value());

        Uuid id = created.topicId(name).get();
        TopicCollection byId = TopicCollection.ofTopicIds(List.of(id));
        awaitEqual("the topic", name, () -> admin.describeTopics(byId).allTopicIds().get().get(id).name());
    }

    @Test
    void eachTopicOfARequestIsCreatedOrRefusedOnItsOwn() throws Exception {
        Map<NewTopic, Class<? extends Throwable>> refusals = Map.of(
                newTopic(topic(1).name, 1), TopicExistsException.class,
                newTopic("no spaces", 1), InvalidTopicException.class,
                newTopic(unique("empty"), 0), InvalidPartitionsException.class,
                new NewTopic(unique("wide"), 1, (short) 4), InvalidReplicationFactorException.class,
                newTopic(unique("odd"), 1).configs(Map.of("colour", "red")), InvalidConfigurationException.class);
        NewTopic sound = newTopic(unique("sound"), 1);

        var outcomes = admin.createTopics(Stream.concat(refusals.keySet().stream(), Stream.of(sound)).toList());
        refusals.forEach((request, refusal) -> assertFails(refusal, outcomes.values().get(request.name())));
        assertEquals(1, outcomes.numPartitions(sound.name()).get());
    }

    @Test
    void validatingChangesNothing() throws Exception {
        NewTopic request = newTopic(unique("topic"), 1);
        admin.createTopics(List.of(request), new CreateTopicsOptions().validateOnly(true)).all().get();
        Topic topic = create(request);

        var growth = Map.of(topic.name, NewPartitions.increaseTo(3));
        admin.createPartitions(growth, new CreatePartitionsOptions().validateOnly(true)).all().get();
        admin.createPartitions(Map.of(topic.name, NewPartitions.increaseTo(2))).all().get();
        awaitEqual("the second growth alone", 2, () -> topic.describe().partitions().size());
    }

    @Test
    void createPartitionsOnlyGrowsATopicThatExists() throws Exception {
        String name = topic(3).name;
        assertFails(InvalidPartitionsException.class, grow(name, 2));
        assertFails(InvalidPartitionsException.class, grow(name, 3));
        assertFails(UnknownTopicOrPartitionException.class, grow(unique("absent"), 3));
    }

    @Test
    void aWideTopicIsDescribedInPages() throws Exception {
        List<String> names = List.of(topic(5).name, topic(3).name);
        DescribeTopicsOptions smallPages = new DescribeTopicsOptions().partitionSizeLimitPerResponse(2);
        awaitEqual("every page", List.of(List.of(0, 1, 2, 3, 4), List.of(0, 1, 2)), () -> {
            Map<String, TopicDescription> described = admin.describeTopics(names, smallPages).allTopicNames().get();
            return names.stream()
                    .map(name -> described.get(name).partitions().stream().map(TopicPartitionInfo::partition).toList())
                    .toList();
        });
    }

    @Test
    void aTopicIsDeletedByNameOrByIdOnce() throws Exception {
        Topic named = topic(1);
        Topic identified = topic(1);
        TopicCollection byId = TopicCollection.ofTopicIds(List.of(identified.describe().topicId()));
        admin.deleteTopics(List.of(named.name)).all().get();
        admin.deleteTopics(byId).all().get();
        named.awaitDeletion();
        identified.awaitDeletion();

        assertFails(UnknownTopicOrPartitionException.class, admin.deleteTopics(List.of(named.name)).all());
        assertFails(UnknownTopicIdException.class, admin.deleteTopics(byId).all());
        assertFails(
                UnknownTopicOrPartitionException.class,
                admin.describeTopics(List.of(unique("absent"))).allTopicNames());
    }

    @Test
    void everyNodeReportsTheSizeOfItsReplica() throws Exception {
        Topic topic = topic(1);
        topic.send(List.of("x".repeat(1000)));
        for (int node : Cluster.NODES) {
            awaitTrue("node " + node + " to count the record", () -> admin
                    .describeLogDirs(List.of(node)).allDescriptions().get().get(node).values().stream()
                    .map(folder -> folder.replicaInfos().get(topic.partition(0)))
                    .anyMatch(replica -> replica != null && replica.size() >= 1000));
        }
    }

    @Test
    void noPartitionIsBeingReassigned() throws Exception {
        assertEquals(Map.of(), admin.listPartitionReassignments().reassignments().get());
        assertEquals(Map.of(), admin.listPartitionReassignments(Set.of(topic(1).partition(0))).reassignments().get());
    }

    @Test
    void replicasArePlacedByHand() throws Exception {
        String name = unique("placed");
        NewTopic twice = new NewTopic(name, Map.of(0, List.of(3, 1, 3)));
        assertFails(InvalidReplicaAssignmentException.class, admin.createTopics(List.of(twice)).all());
        admin.createTopics(List.of(new NewTopic(name, Map.of(0, List.of(3, 1, 2))))).all().get();
        awaitEqual("its replicas", List.of(3, 1, 2), () -> {
            TopicDescription topic = admin.describeTopics(List.of(name)).allTopicNames().get().get(name);
            return topic.partitions().get(0).replicas().stream().map(node -> node.id()).toList();
        });
    }

    private Future<Void> grow(String topic, int partitions) {
        return admin.createPartitions(Map.of(topic, NewPartitions.increaseTo(partitions))).all();
    }
}
