// Stores each line of standard input once, keyed by its first word: producer SERVERS TOPIC
import { buffer } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport, Http2SessionManager } from "@connectrpc/connect-node";
import { RecordService } from "./generated/millrace/v1/record_pb.js";

const SILENCE_MS = 5000; // A node that is alive answers at least every second.
const servers = process.argv[2].split(",");
const topic = process.argv[3];

// Latin-1 has a character for each byte, so the lines are stored as they came.
const input = (await buffer(process.stdin)).toString("latin1").replace(/^\xef\xbb\xbf/, "");
const bytes = (text: string) => Buffer.from(text, "latin1");
const records = (input.match(/[^\r\n]+/g) ?? []).map((line) => ({
  key: bytes(line.split(" ")[0]),
  value: bytes(line),
}));
let producerId = 0n;
let acknowledged = 0;

// A record's number is its index, so a new call goes on from `acknowledged`.
async function* requests(from: number) {
  for (let n = from; n < records.length; n += 100) {
    yield { topic, producerId, sequence: BigInt(n), records: records.slice(n, n + 100) };
  }
}

for (let attempt = 0; acknowledged < records.length; attempt++) {
  const baseUrl = `http://${servers[attempt % servers.length]}`;
  const sessionManager = new Http2SessionManager(baseUrl);
  const client = createClient(RecordService, createGrpcTransport({ baseUrl, sessionManager }));
  const silence = setTimeout(() => sessionManager.abort(new Error("it is silent")), SILENCE_MS);
  try {
    producerId ||= (await client.createProducer({})).producerId;
    for await (const response of client.publish(requests(acknowledged))) {
      acknowledged = Math.max(acknowledged, Number(response.acknowledged));
      silence.refresh();
    }
  } catch (cause) {
    const error = ConnectError.from(cause);
    console.error(`${baseUrl}, after ${acknowledged} records: ${error.rawMessage}`);
    if (error.metadata.get("millrace-retriable") === "false") process.exit(1);
    await sleep(100);
  }
  clearTimeout(silence);
  sessionManager.abort();
}
