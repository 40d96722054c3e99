// Creates, prompts and stops a worker with the official A2A client. Prints the results as JSON.

import { SendMessageRequest, TaskState } from "@a2a-js/sdk";
import { ClientFactory, JsonRpcTransportFactory } from "@a2a-js/sdk/client";

function connect(url, token) {
  const fetchImpl = (target, options) => {
    const headers = new Headers(options.headers);
    headers.set("Authorization", `Bearer ${token}`);
    return fetch(target, { ...options, headers });
  };
  const transports = [new JsonRpcTransportFactory({ fetchImpl })];
  return new ClientFactory({ transports }).createFromUrl(url);
}

function buildRequest(part, ids = {}) {
  const messageId = crypto.randomUUID();
  const message = { messageId, role: "ROLE_USER", parts: [part], ...ids };
  return SendMessageRequest.fromJSON({ message });
}

const getState = (task) => TaskState[task.status.state].replace("TASK_STATE_", "");
const getArtifact = (task) => task.artifacts[0].parts[0].content.value;
const getLastEvent = async (events) =>
  (await Array.fromAsync(events)).at(-1).payload.value;

const controller = await connect(process.argv[2], process.env.CONTROLLER_TOKEN);

async function control(operation, fields) {
  const data = { operation, ...fields };
  return getArtifact(await controller.sendMessage(buildRequest({ data })))[operation];
}

const create = { task: "from a client", agent: "scripted" };
const created = await control("create", { create });
const worker = await connect(created.worker.a2a_url, created.token);
const results = { listed: (await control("list")).workers.map((entry) => entry.task) };

const reply = await worker.sendMessage(buildRequest({ text: "hello" }));
results.blocking = [getState(reply), getArtifact(reply)];

const asked = await getLastEvent(worker.sendMessageStream(buildRequest({ text: "ask" })));
const question = asked.status.message.parts[1].content.value;
results.asked = [getState(asked), question.tool_call.command];
const { taskId, contextId } = asked;
const data = { request: question.request, option: "allow" };
await getLastEvent(worker.sendMessageStream(buildRequest({ data }, { taskId, contextId })));
const answered = await worker.getTask({ id: taskId });
results.answered = [getState(answered), getArtifact(answered)];

const { id } = await worker.sendMessage(buildRequest({ text: "ask" }));
const updates = worker.resubscribeTask({ id });
const snapshot = (await updates.next()).value.payload.value;
await worker.cancelTask({ id });
results.subscribed = [getState(snapshot), getState(await getLastEvent(updates))];
results.tasks = (await worker.listTasks({ status: 0 })).tasks.map(getState);

const stop = { worker_id: created.worker.worker_id };
results.stopped = (await control("stop", { stop })).worker.state;
console.log(JSON.stringify(results));
