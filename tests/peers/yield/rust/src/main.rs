//! The same skill as `../python`, on Yield's Rust SDK.

use serde_json::json;
use yieldskill::{define_skill, Context, SkillResult};

fn program(ctx: &mut Context) -> SkillResult {
    let package = std::env::var("CARGO_PKG_NAME").expect("`cargo run` sets it");
    let first = ctx.run_command("first", "echo first >> ran; echo '<é> & 😀'", 0);
    let context = json!({ "z": first.stdout, "a": [1.0, 1e-7, 18446744073709551615_u64] });
    let schema = json!({ "type": "object", "required": ["n"] });
    let plan = ctx.agent_task("plan", "Is 1 < 2 && é?", Some(context), Some(schema));
    ctx.run_command("second", "echo second >> ran", 30);
    let answer = ctx.ask_user("go", &format!("Apply {plan}?"), &[("yes", "<Yes>"), ("no", "No")]);
    ctx.require(answer == "yes", "it was approved", Some(&plan));
    ctx.run_command("third", "echo third >> ran", 0);
    Ok(json!({ "plan": plan, "package": package }))
}

fn main() {
    define_skill(program);
}
