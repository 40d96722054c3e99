// An ACP agent that streams 400 timestamps, so that a page can measure each chunk's latency.

import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

const send = (message) => console.log(JSON.stringify({ jsonrpc: "2.0", ...message }));

for await (const line of createInterface({ input: process.stdin })) {
  const { id, method } = JSON.parse(line);
  for (let chunk = 0; method === "session/prompt" && chunk < 400; chunk++) {
    const content = { type: "text", text: `${Date.now()} ` };
    const update = { sessionUpdate: "agent_message_chunk", content };
    send({ method: "session/update", params: { sessionId: "clock", update } });
    await sleep(12);
  }
  send({ id, result: { protocolVersion: 1, sessionId: "clock", stopReason: "end_turn" } });
}
