"""The driver of librdkafka, through confluent-kafka."""

import sys
from contextlib import closing

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
    libversion,
)
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
)
from serving import BOOTSTRAP, POLL_MS, REPLICAS, serve

COMMON = {"bootstrap.servers": BOOTSTRAP}

# Destroying a producer could end its transaction.
_left_open = []


def _consumer(call, settings):
    group = {"group.id": call.group, "auto.offset.reset": "earliest"}
    return closing(Consumer(COMMON | group | settings))


def _poll(call, consumer):
    """Yields the records of one poll."""
    for message in consumer.consume(500, POLL_MS / 1000):
        if not message.error():
            yield message
        elif message.error().code() == KafkaError._PARTITION_EOF:
            call.emit("end")
        else:
            print(message.error(), file=sys.stderr)


def _deliver_until_stopped(call, consumer):
    while call.running:
        for message in _poll(call, consumer):
            call.deliver(message.partition(), message.offset(), message.key(), message.value())


def _send(producer, topic, pairs):
    errors = []
    for key, value in pairs:
        producer.produce(topic, value, key, on_delivery=lambda error, _: errors.append(error))
    producer.flush()
    for error in filter(None, errors):
        raise KafkaException(error)


def _ask(method, *arguments):
    """The outcome of an admin request about one thing."""
    admin = AdminClient(COMMON)
    answer = method(admin, *arguments)
    (future,) = answer.values() if isinstance(answer, dict) else [answer]
    return future.result()


def version(call):
    return libversion()[0]


def produce(call):
    _send(Producer(COMMON), call.topic, call.pairs())


def consume(call):
    with _consumer(call, {}) as consumer:
        consumer.subscribe([call.topic])
        _deliver_until_stopped(call, consumer)


def read(call):
    with _consumer(call, {"enable.partition.eof": True}) as consumer:
        start = [TopicPartition(call.topic, 0, call.time or OFFSET_BEGINNING)]
        consumer.assign(consumer.offsets_for_times(start) if call.time else start)
        _deliver_until_stopped(call, consumer)


def relay(call):
    producer = Producer(COMMON | {"transactional.id": call.group})
    producer.init_transactions()
    with _consumer(call, {"enable.auto.commit": False}) as consumer:
        consumer.subscribe([call.topic])
        messages = []
        while len(messages) < call.count and call.running:
            messages.extend(_poll(call, consumer))
        producer.begin_transaction()
        _send(producer, call.output, [(message.key(), message.value()) for message in messages])
        positions = consumer.position(consumer.assignment())
        producer.send_offsets_to_transaction(positions, consumer.consumer_group_metadata())
        if call.ending == "commit":
            producer.commit_transaction()
        elif call.ending == "abort":
            producer.abort_transaction()
        else:
            _left_open.append(producer)


def create_topic(call):
    topic = NewTopic(call.topic, call.partitions, REPLICAS, config={call.name: call.value})
    _ask(AdminClient.create_topics, [topic])


def list_topics(call):
    return list(AdminClient(COMMON).list_topics().topics)


def count_partitions(call):
    return len(AdminClient(COMMON).list_topics().topics[call.topic].partitions)


def add_partitions(call):
    _ask(AdminClient.create_partitions, [NewPartitions(call.topic, call.partitions)])


def get_setting(call):
    settings = _ask(AdminClient.describe_configs, [ConfigResource("topic", call.topic)])
    return settings[call.name].value


def set_setting(call):
    change = ConfigEntry(call.name, call.value, incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", call.topic, incremental_configs=[change])
    _ask(AdminClient.incremental_alter_configs, [resource])


def delete_topic(call):
    _ask(AdminClient.delete_topics, [call.topic])


def list_groups(call):
    groups = _ask(AdminClient.list_consumer_groups)
    for error in groups.errors:
        raise KafkaException(error)
    return [group.group_id for group in groups.valid]


def describe_group(call):
    group = _ask(AdminClient.describe_consumer_groups, [call.group])
    return {"state": group.state.name.title(), "members": len(group.members)}


def group_offset(call):
    request = ConsumerGroupTopicPartitions(call.group)
    return _ask(AdminClient.list_consumer_group_offsets, [request]).topic_partitions[0].offset


def rewind_group(call):
    request = ConsumerGroupTopicPartitions(call.group, [TopicPartition(call.topic, 0, 0)])
    _ask(AdminClient.alter_consumer_group_offsets, [request])


def delete_group(call):
    _ask(AdminClient.delete_consumer_groups, [call.group])


serve(globals())
