package millrace.interop;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.regex.Pattern;
import org.apache.kafka.clients.admin.MemberToRemove;
import org.apache.kafka.clients.admin.RemoveMembersFromConsumerGroupOptions;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.GroupProtocol;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.clients.consumer.RoundRobinAssignor;
import org.apache.kafka.clients.consumer.StickyAssignor;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.common.errors.FencedInstanceIdException;
import org.apache.kafka.common.errors.InconsistentGroupProtocolException;
import org.apache.kafka.common.errors.InvalidRegularExpression;
import org.apache.kafka.common.errors.UnreleasedInstanceIdException;
import org.apache.kafka.common.errors.UnsupportedAssignorException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Assignors, static members and subscriptions by pattern. */
class AssignmentTest extends Scenario {
    private static final String STRATEGY = "partition.assignment.strategy";

    @ParameterizedTest
    @ValueSource(classes = {RangeAssignor.class, RoundRobinAssignor.class, StickyAssignor.class})
    void anEagerAssignorRevokesEverything(Class<?> assignor) throws Exception {
        assertEquals(
                List.of("assigned 4", "revoked 4", "assigned 2"),
                changesWhenASecondMemberJoins(GroupProtocol.CLASSIC, Map.of(STRATEGY, assignor.getName())));
    }

    @Test
    void theCooperativeAssignorRevokesOnlyWhatMoves() throws Exception {
        Map<String, String> cooperative = Map.of(STRATEGY, CooperativeStickyAssignor.class.getName());
        assertEquals(
                List.of("assigned 4", "revoked 2"), changesWhenASecondMemberJoins(GroupProtocol.CLASSIC, cooperative));
    }

    @ParameterizedTest
    @ValueSource(strings = {"uniform", "range"})
    void aServerAssignorRevokesOnlyWhatMoves(String assignor) throws Exception {
        assertEquals(
                List.of("assigned 4", "revoked 2"),
                changesWhenASecondMemberJoins(GroupProtocol.CONSUMER, Map.of("group.remote.assignor", assignor)));
    }

    @Test
    void anUnknownServerAssignorIsRefused() throws Exception {
        assertJoinFails(
                UnsupportedAssignorException.class,
                group(GroupProtocol.CONSUMER),
                Map.of("group.remote.assignor", "astrological"),
                topic(1));
    }

    @Test
    void aMemberWithNoAssignorInCommonIsRefused() throws Exception {
        Topic topic = topic(1);
        Group group = group(GroupProtocol.CLASSIC);
        group.join(Map.of(STRATEGY, RangeAssignor.class.getName()), topic);
        group.awaitShares(1);
        assertJoinFails(
                InconsistentGroupProtocolException.class,
                group,
                Map.of(STRATEGY, RoundRobinAssignor.class.getName()),
                topic);
    }

    @UnderBothProtocols
    void aStaticMemberReturnsToItsPartitionsWithoutARebalance(GroupProtocol protocol) throws Exception {
        Topic topic = topic(2);
        Group group = group(protocol);
        Member stays = group.join(instance("a"), topic);
        Member restarts = group.join(instance("b"), topic);
        group.awaitShares(1, 1);
        topic.send(numbers(0, 2));
        group.awaitValues(2);
        List<Integer> owned = restarts.partitions();
        List<String> changes = stays.changes();

        restarts.close();
        Member restarted = group.join(instance("b"), topic);
        topic.send(numbers(2, 4));

        assertEquals(numbers(0, 4), group.awaitValues(4));
        assertEquals(owned, restarted.partitions());
        assertEquals(changes, stays.changes());
    }

    @Test
    void underTheClassicProtocolASecondUseOfAnInstanceIdFencesTheFirst() throws Exception {
        Topic topic = topic(1);
        topic.send(numbers(0, 1));
        Group group = group(GroupProtocol.CLASSIC);
        try (Consumer<byte[], byte[]> first = group.consumer(instance("a"))) {
            first.subscribe(List.of(topic.name));
            assertEquals(1, first.poll(Await.PATIENCE).count());
            assertEquals(numbers(0, 1), group.join(instance("a"), topic).awaitValues(1));
            assertThrows(FencedInstanceIdException.class, () -> first.poll(Await.PATIENCE));
        }
    }

    @Test
    void underTheConsumerProtocolASecondUseOfAnInstanceIdIsRefused() throws Exception {
        Topic topic = topic(1);
        Group group = group(GroupProtocol.CONSUMER);
        group.join(instance("a"), topic);
        group.awaitShares(1);
        assertJoinFails(UnreleasedInstanceIdException.class, group, instance("a"), topic);
    }

    @UnderBothProtocols
    void anAdministratorRemovesAStaticMemberThatHasGone(GroupProtocol protocol) throws Exception {
        Topic topic = topic(2);
        Group group = group(protocol);
        group.join(instance("a"), topic);
        Member gone = group.join(instance("b"), topic);
        group.awaitShares(1, 1);
        gone.close();

        var removal = new RemoveMembersFromConsumerGroupOptions(List.of(new MemberToRemove("b")));
        admin.removeMembersFromConsumerGroup(group.name, removal).all().get();
        group.awaitShares(2);
        assertEquals(Optional.of("a"), group.describe().members().iterator().next().groupInstanceId());
    }

    @UnderBothProtocols
    void aPatternMatchesWholeNamesOfPresentAndFutureTopics(GroupProtocol protocol) throws Exception {
        String prefix = unique("orders");
        Topic present = create(newTopic(prefix + "-eu", 1));
        create(newTopic(prefix + "-eu-internal", 1));
        present.send(numbers(0, 1));
        String pattern = prefix + "-(eu|us)";
        Member.Subscription subscription = protocol == GroupProtocol.CLASSIC
                ? (consumer, listener) -> consumer.subscribe(Pattern.compile(pattern), listener)
                : (consumer, listener) -> consumer.subscribe(new SubscriptionPattern(pattern), listener);
        Member member = group(protocol).join(Map.of("metadata.max.age.ms", 500), subscription);
        member.awaitValues(1);

        Topic future = create(newTopic(prefix + "-us", 1));
        future.send(numbers(1, 2));
        assertEquals(numbers(0, 2), member.awaitValues(2));
        assertEquals(Set.of(present.partition(0), future.partition(0)), member.owned());
    }

    @Test
    void theCoordinatorRefusesAnInvalidPattern() {
        try (Consumer<byte[], byte[]> consumer = group(GroupProtocol.CONSUMER).consumer(Map.of())) {
            consumer.subscribe(new SubscriptionPattern("orders-("));
            assertThrows(InvalidRegularExpression.class, () -> consumer.poll(Await.PATIENCE));
        }
    }

    private static Map<String, String> instance(String id) {
        return Map.of("group.instance.id", id);
    }

    private static void assertJoinFails(
            Class<? extends Throwable> refusal, Group group, Map<String, ?> settings, Topic topic) {
        try (Consumer<byte[], byte[]> consumer = group.consumer(settings)) {
            consumer.subscribe(List.of(topic.name));
            assertThrows(refusal, () -> consumer.poll(Await.PATIENCE));
        }
    }

    private List<String> changesWhenASecondMemberJoins(GroupProtocol protocol, Map<String, ?> settings)
            throws Exception {
        Topic topic = topic(4);
        Group group = group(protocol);
        Member first = group.join(settings, topic);
        topic.send(numbers(0, 4));
        first.awaitValues(4);

        group.join(settings, topic);
        group.awaitShares(2, 2);
        topic.send(numbers(4, 8));
        assertEquals(numbers(0, 8), group.awaitValues(8));
        return first.changes();
    }
}
