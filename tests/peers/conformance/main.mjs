// Runs every kind of step, in the same order as main.sh and main.py.
import { workflow } from "midwatch";

await workflow(async (ctx) => {
  const command = `echo 'héllo <${ctx.input.who}> & co'`;
  const greeting = (
    await ctx.run("greet", command, { timeout: 30, retrySafe: true })
  ).stdout.trim();
  const failed = await ctx.run("fail", "echo oops >&2; exit 3");
  await ctx.require(failed.exitCode === 3, "a failure is a result", ["test", "3", "=", "3"]);

  const [right, left] = await Promise.all([
    ctx.agent("right", "Count", { context: { n: 2 }, schema: { type: "integer" } }),
    ctx.agent("left", `Say ${greeting}`, { agent: "codex", session: "s", check: "true" }),
  ]);
  for (const number of [1, 2]) {
    await ctx.run("again", `echo ${number}`);
  }
  await ctx.sleep("nap", 0.05);
  return { answer: await ctx.ask("go", `${left} ${right}?`, ["yes", "no"]) };
});
