"""Reviews a branch from several angles at once. A second agent has to confirm each blocker."""

import shlex
from functools import partial
from typing import TypedDict

import midwatch

ANGLES = {
    "correctness": "bugs, unhandled cases and races",
    "security": "injection, leaked secrets and missing checks of rights",
    "tests": "behaviour that changed without a test, and tests that cannot fail",
}
FINDINGS = {
    "type": "array",
    "maxItems": 10,
    "items": {
        "type": "object",
        "required": ["file", "line", "problem", "blocks"],
        "additionalProperties": False,
        "properties": {
            "file": {"type": "string"},
            "line": {"type": "integer"},
            "problem": {"type": "string"},
            "blocks": {"type": "boolean", "description": "Whether it must be fixed before merging"},
        },
    },
}
TREE = "git rev-parse HEAD && git status --porcelain && git diff HEAD | git hash-object --stdin"


class Finding(TypedDict):
    file: str
    line: int
    problem: str
    blocks: bool


def review(ctx: midwatch.Context, commits: str, angle: str) -> list[Finding]:
    findings: list[Finding] = ctx.agent(
        angle,
        f"Review `git diff {commits}` for {ANGLES[angle]}. Change no file. List what you find.",
        schema=FINDINGS,
    )
    for number, finding in enumerate(findings, start=1):
        if finding["blocks"]:
            finding["blocks"] = ctx.agent(
                f"{angle}-confirm-{number}",
                f"A reviewer of `git diff {commits}` wants to block it for this. Read the code, "
                "and change no file. Is the problem real?",
                context=finding,
                schema={"type": "boolean"},
            )
    return findings


@midwatch.workflow
def main(ctx: midwatch.Context) -> dict[str, object]:
    base = shlex.quote((ctx.input or {}).get("base", "main"))
    ends = ctx.run("range", f"git merge-base -- {base} HEAD && git rev-parse HEAD", retry_safe=True)
    if not ends.ok:
        ctx.block(f"cannot compare this branch with {base}: {ends.stderr.strip()}")
    start, end = ends.stdout.split()
    if start == end:
        ctx.refuse(f"this branch has nothing that {base} lacks")

    before = ctx.run("tree-before", TREE, retry_safe=True)
    reviews = ctx.parallel(*(partial(review, ctx, f"{start}..{end}", angle) for angle in ANGLES))
    after = ctx.run("tree-after", TREE, retry_safe=True)
    ctx.require(after.ok and before.stdout == after.stdout, "the reviewers changed nothing", after)

    findings = sorted(
        (finding for findings in reviews for finding in findings),
        key=lambda finding: (not finding["blocks"], finding["file"], finding["line"]),
    )
    return {"mergeable": not any(finding["blocks"] for finding in findings), "findings": findings}
