// Releases the commit that was tested and approved, and no other.
import { workflow } from "midwatch";

/** @param {string} text */
const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

await workflow(async (ctx) => {
  const input = /** @type {Record<string, string | undefined>} */ (ctx.input ?? {});
  if (!/^\d+\.\d+\.\d+(-[\w.]+)?$/.test(input.version ?? "")) {
    return ctx.refuse('the input needs a version, such as {"version": "1.4.0"}');
  }
  const tag = `v${input.version}`;
  const { test = "make test", publish = `git push origin ${tag}` } = input;
  /** @type {(id: string, command: string) => ReturnType<typeof ctx.run>} */
  const look = (id, command) => ctx.run(id, command, { retrySafe: true, timeout: 3600 });

  const state = "git rev-parse HEAD && git status --porcelain --untracked-files=no";
  const before = await look("state", state);
  const [commit = "", ...changes] = before.stdout.trim().split("\n");
  await ctx.require(before.ok && changes.length === 0, "all changes are committed", before);
  const taken = await look("tag-is-free", `git rev-parse --quiet --verify refs/tags/${tag}`);
  await ctx.require(!taken.ok, `${tag} does not exist yet`);

  const tests = await look("test", test);
  await ctx.require(tests.ok, "the tests pass", tests);
  const since = "$(git describe --tags --abbrev=0 2>/dev/null | sed 's/$/../')";
  const log = await look("log", `git log --max-count=500 --format=%s ${since}HEAD`);
  /** @type {string} */
  const notes = await ctx.agent("notes", `Write the release notes of ${tag}, for its users.`, {
    context: { commits: log.stdout.trim().split("\n") },
    schema: { type: "string", minLength: 1, maxLength: 20000 },
  });

  const question = `Release ${commit.slice(0, 12)} as ${tag}, by \`${publish}\`?\n\n${notes}`;
  if ((await ctx.ask("approve", question, ["yes", "no"])) !== "yes") {
    return ctx.refuse("the release was not approved");
  }
  // The answer may have taken days.
  const after = await look("state-again", state);
  await ctx.require(after.stdout === before.stdout, "nothing has changed since the tests", after);

  // Neither is retry-safe: after a crash, a person decides whether it runs again.
  const tagging = `git tag --annotate --cleanup=whitespace --message=${quote(notes)} ${tag} ${commit}`;
  const tagged = await ctx.run("tag", tagging);
  await ctx.require(tagged.ok, "the commit is tagged", tagged);
  const published = await ctx.run("publish", publish, { timeout: 3600 });
  await ctx.require(published.ok, "the release is published", published);
  return { tag, commit, notes };
});
