"""Runs a Python skill for each line on standard input, a socket, and replies with the exit code.

Each execution is a fork of an interpreter that has loaded only Yield's SDK, and has the same state
as under `python SCRIPT ARGUMENTS`. A `!` before the exit code means that it reached a new step.
"""

from __future__ import annotations

import atexit
import builtins
import gc
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType


def watch_suspensions(socket: int) -> None:
    """Reports each suspension on `socket`, because a program can catch the SDK's exception."""
    signal = getattr(sys.modules.get("yieldskill"), "_EmitSignal", None)
    if signal is None:
        return
    original_init = signal.__init__
    has_suspended = False

    def reporting_init(self: Exception, output: dict[str, object]) -> None:
        nonlocal has_suspended
        if has_suspended:
            os._exit(0)
        if output.get("type") != "terminal":
            has_suspended = True
            os.write(socket, b"!")
        original_init(self, output)

    signal.__init__ = reporting_init


def run_script(path: str, code: CodeType) -> int:
    """Runs `code` as the main module, and then performs the interpreter's shutdown steps."""
    main = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    sys.modules["__main__"] = main
    status = 0
    try:
        exec(code, vars(main))
    except SystemExit as system_exit:
        if isinstance(system_exit.code, int):
            status = system_exit.code
        elif system_exit.code is not None:
            print(system_exit.code, file=sys.stderr)
            status = 1
    except BaseException as error:
        # Omit the first frame, which belongs to this function.
        trace = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        status = 1
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    return status


def run_child(start_fd: int, status_fd: int, path: str, code: CodeType) -> None:
    """Writes the exit code to `status_fd`, which is faster than waiting for the process to exit."""
    status = 1
    try:
        if not os.read(start_fd, 1):
            return
        loaded = set(sys.modules)
        status = run_script(path, code) % 256
        sys.stdout.flush()
        # Dropping the modules' references closes the files that the program left open. The garbage
        # collector would discard their buffers, so it runs last.
        for name in ["__main__", *reversed([name for name in sys.modules if name not in loaded])]:
            getattr(sys.modules.pop(name), "__dict__", {}).clear()
        gc.collect()
        sys.stderr.flush()
        os.write(status_fd, bytes([status]))
    finally:
        os._exit(status)


def fork_child(path: str, code: CodeType) -> tuple[int, int, int]:
    """Forks a blocked child. Returns its pid, the pipe that starts it, and its exit code's pipe."""
    (start_read, start_write), (status_read, status_write) = os.pipe(), os.pipe()
    pid = os.fork()
    if pid == 0:
        os.close(start_write)
        run_child(start_read, status_write, path, code)
    os.close(start_read)
    os.close(status_write)
    return pid, start_write, status_read


def serve() -> None:
    socket = os.dup(0)
    null_fd = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null_fd, 0)
    os.close(null_fd)

    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    if sys.path[0] == "":
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    with open(path, "rb") as script:
        code = compile(script.read(), path, "exec", dont_inherit=True)
    # If the SDK is missing, the program's own import reports the error.
    try:
        __import__("yieldskill")
        # OpenSSL initializes at its first use, so do that once before forking.
        __import__("hashlib").sha256()
    except ImportError:
        pass
    watch_suspensions(socket)

    gc.freeze()
    next_child = fork_child(path, code)
    while os.read(socket, 1):
        pid, start_fd, status_fd = next_child
        os.write(start_fd, b"\n")
        os.close(start_fd)
        next_child = fork_child(path, code)
        reported = os.read(status_fd, 1)
        os.close(status_fd)
        status = reported[0] if reported else os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.write(socket, b"%d\n" % (status if status >= 0 else 128 - status))
        if reported:
            os.waitpid(pid, 0)


serve()
