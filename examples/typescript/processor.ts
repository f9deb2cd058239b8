// Writes each record in upper case, exactly once: processor SERVERS GROUP SOURCE TARGET
import { randomUUID } from "node:crypto";
import { PassThrough } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport, Http2SessionManager } from "@connectrpc/connect-node";
import { type ConsumeRequestSchema, GroupService } from "./generated/millrace/v1/group_pb.js";
import type { Record } from "./generated/millrace/v1/record_pb.js";

const SILENCE_MS = 5000; // A node that is alive sends something at least every second.
const servers = process.argv[2].split(",");
const [group, source, target] = process.argv.slice(3);
const join = { group, topics: [source], memberId: randomUUID(), keepalive: true };

function transform(record: Record) {
  // A record without a value deletes its key.
  return { ...record, value: record.value && Buffer.from(Buffer.from(record.value).toString().toUpperCase()) };
}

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
        const output = { topic: target, records: event.value.records.map(transform) };
        send({ case: "transact", value: { outputs: [output], offsets: [event.value.next] } });
        send({ case: "credit", value: 1 });
      } else if (event.case === "revoked") {
        send({ case: "release", value: event.value });
      } else if (event.case === "partitionError") {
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
