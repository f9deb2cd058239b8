package millrace.interop;

import static java.util.stream.Collectors.toMap;
import static millrace.interop.Await.awaitEqual;
import static millrace.interop.Await.awaitTrue;

import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.ConsumerGroupDescription;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.GroupProtocol;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.GroupState;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** A consumer group, and the members that a scenario has started in it. */
final class Group {
    final String name;
    private final Admin admin;
    private final GroupProtocol protocol;
    private final List<Member> members = new ArrayList<>();

    Group(Admin admin, String name, GroupProtocol protocol) {
        this.admin = admin;
        this.name = name;
        this.protocol = protocol;
    }

    static Consumer<byte[], byte[]> consumer(String group, GroupProtocol protocol, Map<String, ?> settings) {
        Map<String, Object> all = new HashMap<>(Map.of(
                "bootstrap.servers", Cluster.BOOTSTRAP,
                "group.id", group,
                "group.protocol", protocol.name(),
                "auto.offset.reset", "earliest",
                "enable.auto.commit", false));
        if (protocol == GroupProtocol.CLASSIC) {
            all.put("heartbeat.interval.ms", 300);
            // Longer than any scenario waits, so that none mistakes an expiry for a departure.
            all.put("session.timeout.ms", (int) Await.PATIENCE.multipliedBy(2).toMillis());
        }
        all.putAll(settings);
        return new KafkaConsumer<>(all, new ByteArrayDeserializer(), new ByteArrayDeserializer());
    }

    Consumer<byte[], byte[]> consumer(Map<String, ?> settings) {
        return consumer(name, protocol, settings);
    }

    Member join(Topic... topics) {
        return join(Map.of(), topics);
    }

    Member join(Map<String, ?> settings, Topic... topics) {
        List<String> names = Stream.of(topics).map(topic -> topic.name).toList();
        return join(settings, (consumer, listener) -> consumer.subscribe(names, listener));
    }

    Member join(Map<String, ?> settings, Member.Subscription subscription) {
        return join(protocol, settings, subscription);
    }

    Member join(GroupProtocol spoken, Map<String, ?> settings, Member.Subscription subscription) {
        Member member = new Member(consumer(name, spoken, settings), subscription);
        members.add(member);
        return member;
    }

    List<Member> join(int count, Map<String, ?> settings, Topic topic) {
        return Stream.generate(() -> join(settings, topic)).limit(count).toList();
    }

    /** Reads {@code count} records with a new member, which then commits and leaves. */
    List<ConsumerRecord<byte[], byte[]>> read(Topic topic, int count) throws Exception {
        Member member = join(topic);
        member.awaitValues(count);
        member.close();
        return member.records();
    }

    /** Waits until the live members own this many partitions each, most first, and the group is stable. */
    void awaitShares(Integer... expected) throws Exception {
        awaitEqual("the group to settle", List.of(List.of(expected), GroupState.STABLE, expected.length), () -> {
            List<Integer> shares = members.stream()
                    .filter(Member::isLive)
                    .map(member -> member.partitions().size())
                    .sorted(Comparator.reverseOrder())
                    .toList();
            if (!shares.equals(List.of(expected))) {
                return shares;
            }
            ConsumerGroupDescription described = describe();
            return List.of(shares, described.groupState(), described.members().size());
        });
    }

    /** What all members, past and present, have read, sorted, once that is at least {@code count} records. */
    List<String> awaitValues(int count) throws Exception {
        awaitTrue(count + " records", () -> values().size() >= count);
        return values();
    }

    List<String> values() {
        return members.stream().flatMap(member -> member.values().stream()).sorted().toList();
    }

    ConsumerGroupDescription describe() throws Exception {
        return admin.describeConsumerGroups(List.of(name)).all().get().get(name);
    }

    Map<TopicPartition, Long> committed() throws Exception {
        return admin.listConsumerGroupOffsets(name).partitionsToOffsetAndMetadata().get().entrySet().stream()
                .collect(toMap(Map.Entry::getKey, entry -> entry.getValue().offset()));
    }

    void closeMembers() throws Exception {
        members.forEach(Member::wakeUp);
        for (Member member : members) {
            member.close();
        }
    }
}
