"""The driver of kafka-python."""

from contextlib import closing

import kafka
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, OffsetAndMetadata, TopicPartition
from kafka.admin import ConfigResource
from serving import BOOTSTRAP, POLL_MS, REPLICAS, serve

COMMON = {"bootstrap_servers": BOOTSTRAP.split(",")}

# Closing a producer could end its transaction.
_left_open = []


def _consumer(*topics, **settings):
    consumer = KafkaConsumer(*topics, auto_offset_reset="earliest", **COMMON, **settings)
    # A member that joins before it knows its topic has to join again. If that outlasts a poll, the
    # client drops its assignment and reads nothing, on Kafka too.
    for topic in topics:
        consumer.partitions_for_topic(topic)
    return closing(consumer)


def _poll(consumer):
    return [record for records in consumer.poll(POLL_MS).values() for record in records]


def _deliver(call, consumer):
    for record in _poll(consumer):
        call.deliver(record.partition, record.offset, record.key, record.value)


def _send(producer, topic, pairs):
    for acknowledgement in [producer.send(topic, value, key) for key, value in pairs]:
        acknowledgement.get()


def _ask(method, *arguments):
    with closing(KafkaAdminClient(**COMMON)) as admin:
        return method(admin, *arguments)


def version(call):
    return kafka.__version__


def produce(call):
    with closing(KafkaProducer(**COMMON)) as producer:
        _send(producer, call.topic, call.pairs())


def consume(call):
    with _consumer(call.topic, group_id=call.group) as consumer:
        while call.running:
            _deliver(call, consumer)


def read(call):
    partition = TopicPartition(call.topic, 0)
    with _consumer(isolation_level="read_committed") as consumer:
        consumer.assign([partition])
        if call.time:
            found = consumer.offsets_for_times({partition: call.time})
            consumer.seek(partition, found[partition].offset)
        end = consumer.end_offsets([partition])[partition]
        while call.running:
            _deliver(call, consumer)
            if consumer.position(partition) >= end:
                call.emit("end")


def relay(call):
    producer = KafkaProducer(transactional_id=call.group, **COMMON)
    producer.init_transactions()
    settings = {"isolation_level": "read_committed", "enable_auto_commit": False}
    with _consumer(call.topic, group_id=call.group, **settings) as consumer:
        records = []
        while len(records) < call.count and call.running:
            records += _poll(consumer)
        producer.begin_transaction()
        _send(producer, call.output, [(record.key, record.value) for record in records])
        offsets = {TopicPartition(call.topic, 0): OffsetAndMetadata(records[-1].offset + 1)}
        producer.send_offsets_to_transaction(offsets, consumer.group_metadata())
        if call.ending == "commit":
            producer.commit_transaction()
        elif call.ending == "abort":
            producer.abort_transaction()
        else:
            return _left_open.append(producer)
    producer.close()


def create_topic(call):
    shape = {"num_partitions": call.partitions, "replication_factor": REPLICAS}
    _ask(KafkaAdminClient.create_topics, {call.topic: shape | {"configs": {call.name: call.value}}})


def list_topics(call):
    return _ask(KafkaAdminClient.list_topics)


def count_partitions(call):
    return len(_ask(KafkaAdminClient.describe_topics, [call.topic])[0]["partitions"])


def add_partitions(call):
    _ask(KafkaAdminClient.create_partitions, {call.topic: call.partitions})


def get_setting(call):
    found = _ask(KafkaAdminClient.describe_configs, [ConfigResource("topic", call.topic)])
    return found["topic"][call.topic][call.name]["value"]


def set_setting(call):
    change = ConfigResource("topic", call.topic, {call.name: call.value})
    _ask(KafkaAdminClient.alter_configs, [change])


def delete_topic(call):
    _ask(KafkaAdminClient.delete_topics, [call.topic])


def list_groups(call):
    return [group["group_id"] for group in _ask(KafkaAdminClient.list_groups)]


def describe_group(call):
    group = _ask(KafkaAdminClient.describe_groups, [call.group])[call.group]
    return {"state": group["group_state"], "members": len(group["members"])}


def group_offset(call):
    offsets = _ask(KafkaAdminClient.list_group_offsets, call.group)[call.group]
    return offsets[TopicPartition(call.topic, 0)].offset


def rewind_group(call):
    start = {TopicPartition(call.topic, 0): OffsetAndMetadata(0)}
    _ask(KafkaAdminClient.alter_group_offsets, call.group, start)


def delete_group(call):
    _ask(KafkaAdminClient.delete_groups, [call.group])


serve(globals())
