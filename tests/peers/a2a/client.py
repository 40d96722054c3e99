"""Creates, prompts and stops a worker with the official A2A client. Prints the results as JSON."""

import asyncio
import json
import os
import sys

import httpx
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_artifact_text, get_data_parts, new_data_message, new_text_message
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    Role,
    SendMessageRequest,
    SubscribeToTaskRequest,
    TaskState,
)


async def connect(url, token, *, streaming=True):
    http = httpx.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60)
    return await create_client(url, ClientConfig(httpx_client=http, streaming=streaming))


def send(client, message):
    message.role = Role.ROLE_USER
    return client.send_message(SendMessageRequest(message=message))


async def collect(events):
    return [event async for event in events]


def get_state(task):
    return TaskState.Name(task.status.state).removeprefix("TASK_STATE_")


async def main(url):
    controller = await connect(url, os.environ["CONTROLLER_TOKEN"])

    async def control(operation, **fields):
        [reply] = await collect(
            send(controller, new_data_message({"operation": operation, **fields}))
        )
        return get_data_parts(reply.task.artifacts[0].parts)[0][operation]

    created = await control("create", create={"task": "from a client", "agent": "scripted"})
    address = created["worker"]["a2a_url"], created["token"]
    worker, blocking = await connect(*address), await connect(*address, streaming=False)
    results = {"listed": [entry["task"] for entry in (await control("list"))["workers"]]}

    [reply] = await collect(send(blocking, new_text_message("hello")))
    results["blocking"] = [get_state(reply.task), get_artifact_text(reply.task.artifacts[0])]

    asked = (await collect(send(worker, new_text_message("ask"))))[-1].status_update
    [request] = get_data_parts(asked.status.message.parts)
    results["asked"] = [get_state(asked), request["tool_call"]["command"]]
    answer = new_data_message({"request": request["request"], "option": "allow"})
    answer.task_id, answer.context_id = asked.task_id, asked.context_id
    await collect(send(worker, answer))
    answered = await worker.get_task(GetTaskRequest(id=asked.task_id))
    results["answered"] = [get_state(answered), get_artifact_text(answered.artifacts[0])]

    waiting = (await collect(send(worker, new_text_message("ask"))))[0].task
    updates = worker.subscribe(SubscribeToTaskRequest(id=waiting.id))
    snapshot = (await updates.__anext__()).task
    await worker.cancel_task(CancelTaskRequest(id=waiting.id))
    last_update = (await collect(updates))[-1].status_update
    results["subscribed"] = [get_state(snapshot), get_state(last_update)]
    listing = await worker.list_tasks(ListTasksRequest())
    results["tasks"] = [get_state(task) for task in listing.tasks]

    stopped = await control("stop", stop={"worker_id": created["worker"]["worker_id"]})
    results["stopped"] = stopped["worker"]["state"]
    print(json.dumps(results))


asyncio.run(main(sys.argv[1]))
