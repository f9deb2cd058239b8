package millrace.interop;

import static millrace.interop.Await.awaitEqual;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.ConsumerGroupDescription;
import org.apache.kafka.clients.admin.ListGroupsOptions;
import org.apache.kafka.clients.admin.MemberDescription;
import org.apache.kafka.clients.consumer.GroupProtocol;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.GroupState;
import org.apache.kafka.common.GroupType;
import org.apache.kafka.common.errors.GroupIdNotFoundException;
import org.apache.kafka.common.errors.GroupNotEmptyException;
import org.apache.kafka.common.errors.GroupSubscribedToTopicException;
import org.apache.kafka.common.errors.UnknownMemberIdException;
import org.junit.jupiter.api.Test;

/** The admin requests about groups. */
class GroupAdminTest extends Scenario {
    @UnderBothProtocols
    void aGroupIsDescribedWithItsMembers(GroupProtocol protocol) throws Exception {
        Topic topic = topic(2);
        Group group = group(protocol);
        String client = unique("worker");
        group.join(Map.of("client.id", client), topic);
        group.awaitShares(2);

        ConsumerGroupDescription described = group.describe();
        assertEquals(GroupType.parse(protocol.name()), described.type());
        assertFalse(described.isSimpleConsumerGroup());
        assertTrue(Cluster.NODES.contains(described.coordinator().id()));
        MemberDescription member = described.members().iterator().next();
        assertEquals(client, member.clientId());
        assertEquals("/127.0.0.1", member.host());
        assertEquals(Set.of(topic.partition(0), topic.partition(1)), member.assignment().topicPartitions());
    }

    @UnderBothProtocols
    void groupsAreListedByStateAndType(GroupProtocol protocol) throws Exception {
        Group group = group(protocol);
        group.join(topic(1));
        group.awaitShares(1);

        for (GroupType type : List.of(GroupType.CLASSIC, GroupType.CONSUMER)) {
            boolean listed = isListed(group, new ListGroupsOptions().withTypes(Set.of(type)));
            assertEquals(type == GroupType.parse(protocol.name()), listed);
        }
        assertTrue(isListed(group, ListGroupsOptions.forConsumerGroups()));
        assertTrue(isListed(group, new ListGroupsOptions().inGroupStates(Set.of(GroupState.STABLE))));
        assertFalse(isListed(group, new ListGroupsOptions().inGroupStates(Set.of(GroupState.EMPTY))));
    }

    @UnderBothProtocols
    void aGroupIsDeletedWithItsOffsetsOnlyOnceItIsEmpty(GroupProtocol protocol) throws Exception {
        Topic topic = topic(1);
        topic.send(numbers(0, 1));
        Group group = group(protocol);
        group.join(topic).awaitValues(1);
        assertFails(GroupNotEmptyException.class, admin.deleteConsumerGroups(List.of(group.name)).all());

        group.closeMembers();
        admin.deleteConsumerGroups(List.of(group.name)).all().get();
        assertFalse(isListed(group, new ListGroupsOptions()));
        assertEquals(Map.of(), group.committed());
    }

    @Test
    void aMissingGroupIsNotFound() {
        List<String> absent = List.of(unique("absent"));
        assertFails(GroupIdNotFoundException.class, admin.describeConsumerGroups(absent).all());
        assertFails(GroupIdNotFoundException.class, admin.deleteConsumerGroups(absent).all());
    }

    @UnderBothProtocols
    void offsetsAreDeletedOnlyForTopicsThatNoMemberReads(GroupProtocol protocol) throws Exception {
        Topic current = topic(1);
        Topic former = topic(1);
        Group group = group(protocol);
        setOffset(group, current, 0).get();
        setOffset(group, former, 0).get();
        group.join(current);
        group.awaitShares(1);

        var outcomes = admin.deleteConsumerGroupOffsets(group.name, Set.of(current.partition(0), former.partition(0)));
        assertFails(GroupSubscribedToTopicException.class, outcomes.partitionResult(current.partition(0)));
        outcomes.partitionResult(former.partition(0)).get();
        assertEquals(Map.of(current.partition(0), 0L), group.committed());
    }

    @UnderBothProtocols
    void offsetsCannotBeMovedUnderALiveMember(GroupProtocol protocol) throws Exception {
        Topic topic = topic(1);
        Group group = group(protocol);
        group.join(topic);
        group.awaitShares(1);
        assertFails(UnknownMemberIdException.class, setOffset(group, topic, 0));
    }

    @Test
    void deletingATopicDeletesItsOffsets() throws Exception {
        Topic kept = topic(1);
        Topic deleted = topic(1);
        Group group = group(GroupProtocol.CLASSIC);
        setOffset(group, kept, 0).get();
        setOffset(group, deleted, 0).get();
        admin.deleteTopics(List.of(deleted.name)).all().get();
        awaitEqual("the other topic's offset alone", Map.of(kept.partition(0), 0L), group::committed);
    }

    private Future<Void> setOffset(Group group, Topic topic, long offset) {
        return admin.alterConsumerGroupOffsets(group.name, Map.of(topic.partition(0), new OffsetAndMetadata(offset)))
                .all();
    }

    private boolean isListed(Group group, ListGroupsOptions filter) throws Exception {
        return admin.listGroups(filter).all().get().stream().anyMatch(listed -> listed.groupId().equals(group.name));
    }
}
