// A test against a broker of its own. It needs `millrace` on the PATH.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { type TestContext, test } from "node:test";
import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { RecordService } from "./generated/millrace/v1/record_pb.js";

async function startBroker(context: TestContext): Promise<string> {
  const broker = spawn("millrace", ["dev", "--ephemeral", "--topic", "orders:1", "--json"]);
  context.after(() => broker.kill());
  const [line] = await once(createInterface(broker.stdout), "line");
  return JSON.parse(line).servers;
}

test("an order comes back", async (context) => {
  const baseUrl = `http://${await startBroker(context)}`;
  const client = createClient(RecordService, createGrpcTransport({ baseUrl }));
  await client.produce({ topic: "orders", records: [{ value: Buffer.from("ann tea") }] });
  const { records } = await client.fetch({ topic: "orders" });
  const values = records.map((record) => new TextDecoder().decode(record.value));
  assert.deepEqual(values, ["ann tea"]);
});
