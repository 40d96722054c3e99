// This program runs again from the top whenever the run continues, and each finished step gives its
// recorded result. So do all that has an effect, or can change, in a step.
import { workflow } from "midwatch";

await workflow(async (ctx) => {
  const files = await ctx.run("files", "ls", { retrySafe: true });
  const description = await ctx.agent(
    "describe",
    "Describe a directory with these files in one sentence.",
    { context: files.stdout, schema: { type: "string" } },
  );
  const answer = await ctx.ask("accept", `Is this right? ${description}`, ["yes", "no"]);
  await ctx.require(answer === "yes", "the description was accepted");
  return { description };
});
