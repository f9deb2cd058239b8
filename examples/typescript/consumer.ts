// Prints a topic's records as a member of a group: consumer SERVERS GROUP TOPIC
import { randomUUID } from "node:crypto";
import { PassThrough } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport, Http2SessionManager } from "@connectrpc/connect-node";
import { type ConsumeRequestSchema, GroupService } from "./generated/millrace/v1/group_pb.js";

const SILENCE_MS = 5000; // A node that is alive sends something at least every second.
const servers = process.argv[2].split(",");
const [group, topic] = process.argv.slice(3);
const join = { group, topics: [topic], memberId: randomUUID(), keepalive: true };
const printed = new Map<string, bigint>(); // What was not committed comes again in a new call.

for (let attempt = 0; ; attempt++) {
  const baseUrl = `http://${servers[attempt % servers.length]}`;
  const sessionManager = new Http2SessionManager(baseUrl);
  const client = createClient(GroupService, createGrpcTransport({ baseUrl, sessionManager }));
  const silence = setTimeout(() => sessionManager.abort(new Error("it is silent")), SILENCE_MS);
  const requests = new PassThrough({ objectMode: true });
  const send = (request: MessageInitShape<typeof ConsumeRequestSchema>["request"]) => requests.write({ request });
  // A higher attachment shuts out the last call, and so takes over its partitions at once.
  send({ case: "join", value: { ...join, attachment: BigInt(attempt) } });
  try {
    for await (const { event } of client.consume(requests)) {
      if (event.case === "records" && event.value.next) {
        const { records, next } = event.value;
        const partition = `${next.partition?.topicId} ${next.partition?.partition}`;
        for (const { offset = 0n, value = new Uint8Array() } of records) {
          if (offset <= (printed.get(partition) ?? -1n)) continue;
          process.stdout.write(Buffer.concat([value, Buffer.from("\n")]));
          printed.set(partition, offset);
        }
        send({ case: "commit", value: { offsets: [next] } });
        send({ case: "credit", value: 1 });
      } else if (event.case === "revoked") {
        send({ case: "release", value: event.value });
      } else if (event.case === "partitionError" || (event.case === "committed" && event.value.error)) {
        console.error(event.value.error?.message);
      }
      silence.refresh();
    }
  } catch (cause) {
    const { rawMessage, metadata } = ConnectError.from(cause);
    console.error(`${baseUrl}: ${rawMessage}`);
    const isFenced = metadata.get("millrace-code") === "ERROR_CODE_MEMBER_FENCED";
    if (metadata.get("millrace-retriable") === "false" && !isFenced) process.exit(1);
  }
  clearTimeout(silence);
  sessionManager.abort();
  await sleep(100);
}
