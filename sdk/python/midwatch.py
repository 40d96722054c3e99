"""Write a Midwatch workflow in Python.

The program reruns from the start each time that the run resumes, and receives the recorded results
of its earlier steps. It must therefore request the same steps each time: read the clock, files and
the network only in steps.
"""

from __future__ import annotations

import json
import os
import socket
import sys

# Importing `typing` would take longer than all other imports, at every start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, NoReturn, TypeVar

    T = TypeVar("T")

__all__ = ["CommandResult", "Context", "workflow"]


class CommandResult:
    """The result of a command. A stream over 1 MiB has only its head, its tail and a file name."""

    def __init__(self, exit_code: int, stdout: str, stderr: str, timed_out: bool = False) -> None:
        self.exit_code = exit_code
        self.stdout = stdout
        self.stderr = stderr
        self.timed_out = timed_out

    @property
    def ok(self) -> bool:
        """Whether the command exited with code 0."""
        return self.exit_code == 0

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"CommandResult({vars(self)})"


def _to_json_value(value: object) -> object:
    if isinstance(value, CommandResult):
        return vars(value)
    raise TypeError(f"a {type(value).__name__} cannot be recorded: it has no JSON form")


_encode = json.JSONEncoder(default=_to_json_value, allow_nan=False).encode


class Context:
    """The steps that a workflow can request. Concurrent steps need different ids."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._idle_connections: list[socket.socket] = []
        self.input: Any = self._call("input")
        """The JSON that the run was started with, or None."""

    def run(
        self, id: str, command: str, *, timeout: float | None = None, retry_safe: bool = False
    ) -> CommandResult:
        """Runs a shell command in the directory where the run was started.

        `timeout` is in seconds, 600 by default. After an interruption, only a `retry_safe` command
        is rerun without confirmation.
        """
        payload = {"command": command, "timeout_seconds": timeout, "retry_safe": retry_safe}
        return CommandResult(**self._step(id, "run_command", payload))

    def agent(
        self,
        id: str,
        instruction: str,
        *,
        context: Any = None,
        schema: Any = None,
        agent: str | None = None,
        session: str | None = None,
        check: str | None = None,
    ) -> Any:
        """Gives `instruction` to an agent, and returns its result, which matches `schema`.

        Steps with the same `session` share a conversation. `check` is a shell command that must
        pass before the result is accepted.
        """
        payload = {
            "instruction": instruction,
            "context": context,
            "agent": agent,
            "session": session,
            "check": check,
        }
        return self._step(id, "agent_task", payload, schema)

    def ask(self, id: str, question: str, options: Iterable[str] = ()) -> str:
        """Asks the user `question`. If `options` is not empty, the answer is one of them."""
        payload = {"question": question, "options": [{"value": value} for value in options]}
        return str(self._step(id, "ask_user", payload)["value"])

    def sleep(self, id: str, duration: float | str) -> None:
        """Waits for `duration`, in seconds or as text such as "1h30m", across restarts."""
        self._step(id, "sleep", {"duration": duration})

    def require(self, holds: object, claim: str, evidence: Any = None) -> None:
        """Records `claim` as passed if `holds` is true, and otherwise ends the run as failed."""
        self._call({"require": {"claim": claim, "passed": bool(holds), "evidence": evidence}})

    def parallel(self, *branches: Callable[[], T]) -> list[T]:
        """Calls each function on its own thread, and returns their results in order.

        An exception in one branch is raised immediately, while the other branches continue.
        """
        from queue import SimpleQueue
        from threading import Thread

        results: dict[int, T] = {}
        ended: SimpleQueue[BaseException | None] = SimpleQueue()

        def run_branch(index: int) -> None:
            try:
                results[index] = branches[index]()
                ended.put(None)
            except BaseException as error:
                ended.put(error)

        for index in range(len(branches)):
            Thread(target=run_branch, args=(index,), daemon=True).start()
        for _ in branches:
            if (error := ended.get()) is not None:
                raise error
        return [results[index] for index in range(len(branches))]

    def block(self, reason: str) -> NoReturn:
        """Ends the run as blocked: it cannot continue."""
        self._end({"status": "blocked", "reason": reason})

    def refuse(self, reason: str) -> NoReturn:
        """Ends the run as refused: it should not continue."""
        self._end({"status": "refused", "reason": reason})

    def _end(self, ending: dict[str, Any]) -> NoReturn:
        self._call({"end": ending})
        sys.exit(0)

    def _step(self, id: str, kind: str, payload: object, schema: Any = None) -> Any:
        request = {"id": id, "kind": kind, "payload": payload, "output_schema": schema}
        return self._call({"step": request})

    def _call(self, call: object) -> Any:
        line = _encode(call).encode() + b"\n"
        try:
            connection = self._idle_connections.pop()
        except IndexError:
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(self._address)
        connection.sendall(line)
        reply = bytearray()
        while not reply.endswith(b"\n"):
            chunk = connection.recv(65536)
            if not chunk:
                # The driver has exited. Exit without running any exception handler.
                os._exit(1)
            reply += chunk
        self._idle_connections.append(connection)
        return json.loads(reply)


def workflow(main: Callable[[Context], T]) -> Callable[[Context], T]:
    """Runs `main` as the workflow immediately, so it must be the last definition in its script.

    The return value of `main` is the run's result. In an imported module, `main` is not run.
    """
    if main.__module__ != "__main__":
        return main
    address = os.environ.get("MIDWATCH_STEP_SOCKET")
    if address is None:
        sys.exit("This is a workflow. Start it with `midwatch workflow run`.")
    context = Context(address)
    context._end({"status": "completed", "result": main(context)})
