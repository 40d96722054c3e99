"""This program runs again from the top whenever the run continues, and each finished step gives its
recorded result. So do all that has an effect, or can change, in a step.
"""

import midwatch


@midwatch.workflow
def main(ctx: midwatch.Context) -> dict[str, str]:
    files = ctx.run("files", "ls", retry_safe=True)
    description = ctx.agent(
        "describe",
        "Describe a directory with these files in one sentence.",
        context=files.stdout.splitlines(),
        schema={"type": "string"},
    )
    answer = ctx.ask("accept", f"Is this right? {description}", ["yes", "no"])
    ctx.require(answer == "yes", "the description was accepted")
    return {"description": description}
