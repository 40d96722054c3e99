"""Runs every kind of step, in the same order as main.sh and main.mjs."""

import midwatch


@midwatch.workflow
def main(ctx):
    command = f"echo 'héllo <{ctx.input['who']}> & co'"
    greeting = ctx.run("greet", command, timeout=30, retry_safe=True).stdout.strip()
    failed = ctx.run("fail", "echo oops >&2; exit 3")
    ctx.require(failed.exit_code == 3, "a failure is a result", ["test", "3", "=", "3"])

    right, left = ctx.parallel(
        lambda: ctx.agent("right", "Count", context={"n": 2}, schema={"type": "integer"}),
        lambda: ctx.agent("left", f"Say {greeting}", agent="codex", session="s", check="true"),
    )
    for number in (1, 2):
        ctx.run("again", f"echo {number}")
    ctx.sleep("nap", 0.05)
    return {"answer": ctx.ask("go", f"{left} {right}?", ["yes", "no"])}
