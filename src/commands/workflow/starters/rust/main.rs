//! This program starts afresh for each step, and each finished step gives its recorded result. So do
//! all that has an effect, or can change, in a step.

use serde_json::json;
use yieldskill::{define_skill, Context, SkillResult};

fn program(ctx: &mut Context) -> SkillResult {
    let files = ctx.run_command("files", "ls", 0);
    let description = ctx.agent_task(
        "describe",
        "Describe a directory with these files in one sentence.",
        Some(json!(files.stdout)),
        Some(json!({ "type": "string" })),
    );
    let question = format!("Is this right? {description}");
    let answer = ctx.ask_user("accept", &question, &[("yes", "Accept it"), ("no", "Reject it")]);
    ctx.require(answer == "yes", "the description was accepted", None);
    Ok(json!({ "description": description }))
}

fn main() {
    define_skill(program);
}
