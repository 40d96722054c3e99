"""A skill on Yield's own SDK, with text and numbers that encoders disagree about."""

from yieldskill import define_skill


def program(ctx):
    first = ctx.run_command("first", "echo first >> ran; echo '<é> & 😀'")
    context = {"z": first.stdout, "a": [1.0, 1e-7, 10**30, "\u2028"]}
    plan = ctx.agent_task("plan", "Is 1 < 2 && é?", context, {"type": "object", "required": ["n"]})
    ctx.run_command("second", "echo second >> ran", 30)
    options = [{"value": "yes", "label": "<Yes>"}, {"value": "no"}]
    answer = ctx.ask_user("go", f"Apply {plan}?", options)
    ctx.require(answer == "yes", "it was approved", first)
    ctx.run_command("third", "echo third >> ran")
    return {"plan": plan}


define_skill(program)
