"""Drives `midwatch mcp` with the official client, and prints the results as JSON."""

import asyncio
import json
import os
import sys

from mcp import Client, StdioServerParameters


async def main(mode):
    server = StdioServerParameters(command="midwatch", args=["mcp"], env=dict(os.environ))
    async with Client(server, mode=mode) as client:

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            text = result.content[0].text
            return text if result.is_error else json.loads(text)

        tools = (await client.list_tools()).tools
        started = await call("session_start", prompt="ahoy", agent="scripted", verify="true")
        task = await call("task_add", title="ahoy", agent="scripted", allow_empty=True)
        workflow = await call("workflow_start", source="flow")
        results = {
            "task": await call("run_await", run=task["task"]["id"]),
            "workflow": await call("run_await", run=workflow["snapshot"]["id"]),
            "tools": [tool.name for tool in tools],
            "session": await call("run_await", run=started["snapshot"]["id"]),
            "refusal": await call("inbox_answer", item="i_", value="allow"),
        }
    print(json.dumps(results))


asyncio.run(main(sys.argv[1]))
