"""The driver of aiokafka, which has no call that deletes a group."""

import asyncio

import aiokafka
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from serving import BOOTSTRAP, POLL_MS, REPLICAS, serve

COMMON = {"bootstrap_servers": BOOTSTRAP}


def _consumer(*topics, **settings):
    return AIOKafkaConsumer(*topics, auto_offset_reset="earliest", **COMMON, **settings)


async def _poll(consumer):
    batches = await consumer.getmany(timeout_ms=POLL_MS)
    return [record for records in batches.values() for record in records]


async def _deliver(call, consumer):
    for record in await _poll(consumer):
        call.deliver(record.partition, record.offset, record.key, record.value)


async def _send(producer, topic, pairs):
    await asyncio.gather(*[await producer.send(topic, value, key) for key, value in pairs])


async def _ask(method, *arguments):
    admin = AIOKafkaAdminClient(**COMMON)
    await admin.start()
    try:
        return await method(admin, *arguments)
    finally:
        await admin.close()


def version(call):
    return aiokafka.__version__


async def produce(call):
    async with AIOKafkaProducer(**COMMON) as producer:
        await _send(producer, call.topic, call.pairs())


async def consume(call):
    async with _consumer(call.topic, group_id=call.group) as consumer:
        while call.running:
            await _deliver(call, consumer)


async def read(call):
    partition = TopicPartition(call.topic, 0)
    async with _consumer(isolation_level="read_committed") as consumer:
        consumer.assign([partition])
        if call.time:
            found = await consumer.offsets_for_times({partition: call.time})
            consumer.seek(partition, found[partition].offset)
        end = (await consumer.end_offsets([partition]))[partition]
        while call.running:
            await _deliver(call, consumer)
            if await consumer.position(partition) >= end:
                call.emit("end")


async def relay(call):
    settings = {"isolation_level": "read_committed", "enable_auto_commit": False}
    async with (
        AIOKafkaProducer(transactional_id=call.group, **COMMON) as producer,
        _consumer(call.topic, group_id=call.group, **settings) as consumer,
    ):
        records = []
        while len(records) < call.count and call.running:
            records += await _poll(consumer)
        await producer.begin_transaction()
        await _send(producer, call.output, [(record.key, record.value) for record in records])
        offsets = {TopicPartition(call.topic, 0): records[-1].offset + 1}
        await producer.send_offsets_to_transaction(offsets, call.group)
        if call.ending == "commit":
            await producer.commit_transaction()
        elif call.ending == "abort":
            await producer.abort_transaction()


async def create_topic(call):
    topic = NewTopic(call.topic, call.partitions, REPLICAS, topic_configs={call.name: call.value})
    await _ask(AIOKafkaAdminClient.create_topics, [topic])


async def list_topics(call):
    return await _ask(AIOKafkaAdminClient.list_topics)


async def count_partitions(call):
    (topic,) = await _ask(AIOKafkaAdminClient.describe_topics, [call.topic])
    return len(topic["partitions"])


async def add_partitions(call):
    await _ask(AIOKafkaAdminClient.create_partitions, {call.topic: NewPartitions(call.partitions)})


async def get_setting(call):
    wanted = ConfigResource(ConfigResourceType.TOPIC, call.topic, {call.name: None})
    (response,) = await _ask(AIOKafkaAdminClient.describe_configs, [wanted])
    return response.to_object()["resources"][0]["config_entries"][0]["config_value"]


async def set_setting(call):
    change = ConfigResource(ConfigResourceType.TOPIC, call.topic, {call.name: call.value})
    await _ask(AIOKafkaAdminClient.alter_configs, [change])


async def delete_topic(call):
    await _ask(AIOKafkaAdminClient.delete_topics, [call.topic])


async def list_groups(call):
    return [name for name, *_ in await _ask(AIOKafkaAdminClient.list_consumer_groups)]


async def describe_group(call):
    (response,) = await _ask(AIOKafkaAdminClient.describe_consumer_groups, [call.group])
    (group,) = response.to_object()["groups"]
    return {"state": group["state"], "members": len(group["members"])}


async def group_offset(call):
    offsets = await _ask(AIOKafkaAdminClient.list_consumer_group_offsets, call.group)
    return offsets[TopicPartition(call.topic, 0)].offset


async def rewind_group(call):
    partition = TopicPartition(call.topic, 0)
    async with _consumer(group_id=call.group, enable_auto_commit=False) as consumer:
        consumer.assign([partition])
        await consumer.commit({partition: 0})


serve(globals())
