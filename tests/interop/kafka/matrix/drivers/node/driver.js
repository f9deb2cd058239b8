// The driver of KafkaJS. ../../README.md describes its commands.
//
// Usage: node driver.js BOOTSTRAP

const { createInterface } = require("node:readline");
const { format } = require("node:util");
const { ConfigResourceTypes, Kafka, logLevel } = require("kafkajs");

const REPLICAS = 3;

const kafka = new Kafka({
  brokers: process.argv[2].split(","),
  logLevel: logLevel.WARN,
  // Standard output is for events.
  logCreator: () => (entry) => process.stderr.write(format("%j\n", entry.log)),
});

function emit(call, event, fields) {
  console.log(JSON.stringify({ id: call.id, event, ...fields }));
}

function deliver(call, { partition, message }) {
  const [key, value] = [message.key?.toString(), message.value?.toString()];
  emit(call, "record", { partition, offset: Number(message.offset), key, value });
}

async function connected(client, use) {
  await client.connect();
  try {
    return await use(client);
  } finally {
    await client.disconnect();
  }
}

// Lends `use` a member of the call's group, and fails if the member crashes for good.
function asMember(call, use) {
  return connected(kafka.consumer({ groupId: call.group }), async (consumer) => {
    const crashed = new Promise((_, reject) =>
      consumer.on(consumer.events.CRASH, ({ payload }) => payload.restart || reject(payload.error)),
    );
    await consumer.subscribe({ topic: call.topic, fromBeginning: true });
    return Promise.race([crashed, use(consumer)]);
  });
}

const administer = (ask) => (call) => connected(kafka.admin(), (admin) => ask(admin, call));

const resource = (topic, fields) => ({ resources: [{ type: ConfigResourceTypes.TOPIC, name: topic, ...fields }] });

const commands = {
  version: () => require("kafkajs/package.json").version,

  produce: ({ topic, records }) =>
    connected(kafka.producer(), (producer) => producer.send({ topic, messages: records })),

  consume: (call) =>
    asMember(call, async (consumer) => {
      await consumer.run({ eachMessage: async (each) => deliver(call, each) });
      await call.stopped;
    }),

  // KafkaJS reads only in a group.
  async read(call) {
    const { topic, time } = call;
    const starts = time ? await administer((admin) => admin.fetchTopicOffsetsByTimestamp(topic, time))() : [];
    await asMember(call, async (consumer) => {
      consumer.on(consumer.events.END_BATCH_PROCESS, ({ payload }) => payload.offsetLag === "0" && emit(call, "end"));
      const running = consumer.run({ eachMessage: async (each) => deliver(call, each) });
      for (const start of starts) consumer.seek({ topic, ...start });
      await running;
      await call.stopped;
    });
  },

  async relay(call) {
    const { topic, group, count, ending } = call;
    const settings = { transactionalId: group, idempotent: true, maxInFlightRequests: 1 };
    await connected(kafka.producer(settings), async (producer) => {
      const transaction = await producer.transaction();
      await asMember(call, async (consumer) => {
        const input = [];
        await new Promise((resolve, reject) => {
          const eachMessage = async ({ message }) => input.push(message) === count && resolve();
          consumer.run({ autoCommit: false, eachMessage }).catch(reject);
        });
        await transaction.send({ topic: call.output, messages: input.map(({ key, value }) => ({ key, value })) });
        const partitions = [{ partition: 0, offset: String(Number(input.at(-1).offset) + 1) }];
        await transaction.sendOffsets({ consumerGroupId: group, topics: [{ topic, partitions }] });
        if (ending === "commit") await transaction.commit();
        if (ending === "abort") await transaction.abort();
      });
    });
  },

  create_topic: administer((admin, { topic, partitions, name, value }) =>
    admin.createTopics({
      // On Kafka the wait fails whenever it asks a broker that has yet to hear of the topic.
      waitForLeaders: false,
      topics: [{ topic, numPartitions: partitions, replicationFactor: REPLICAS, configEntries: [{ name, value }] }],
    }),
  ),
  list_topics: administer((admin) => admin.listTopics()),
  count_partitions: administer(async (admin, { topic }) => {
    const { topics } = await admin.fetchTopicMetadata({ topics: [topic] });
    return topics[0].partitions.length;
  }),
  add_partitions: administer((admin, { topic, partitions }) =>
    admin.createPartitions({ topicPartitions: [{ topic, count: partitions }] }),
  ),
  get_setting: administer(async (admin, { topic, name }) => {
    const { resources } = await admin.describeConfigs(resource(topic, { configNames: [name] }));
    return resources[0].configEntries[0].configValue;
  }),
  set_setting: administer((admin, { topic, name, value }) =>
    admin.alterConfigs(resource(topic, { configEntries: [{ name, value }] })),
  ),
  delete_topic: administer((admin, { topic }) => admin.deleteTopics({ topics: [topic] })),
  list_groups: administer(async (admin) => (await admin.listGroups()).groups.map((each) => each.groupId)),
  describe_group: administer(async (admin, { group }) => {
    const [{ state, members }] = (await admin.describeGroups([group])).groups;
    return { state, members: members.length };
  }),
  group_offset: administer(async (admin, { group, topic }) => {
    const [{ partitions }] = await admin.fetchOffsets({ groupId: group, topics: [topic] });
    return Number(partitions[0].offset);
  }),
  rewind_group: administer((admin, { group, topic }) => admin.resetOffsets({ groupId: group, topic, earliest: true })),
  delete_group: administer((admin, { group }) => admin.deleteGroups([group])),
};

const stops = new Map();

async function answer(line) {
  const call = JSON.parse(line);
  if (call.command === "stop") return stops.get(call.id)();
  call.stopped = new Promise((resolve) => stops.set(call.id, resolve));
  try {
    emit(call, "done", { result: (await commands[call.command](call)) ?? null });
  } catch (error) {
    emit(call, "failed", { error: error.stack });
  }
}

createInterface({ input: process.stdin }).on("line", answer).on("close", process.exit);
