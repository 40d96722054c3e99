// The dashboard in a real browser. tests/peers/dashboard.rs runs each scenario as a test.

import assert from "node:assert/strict";
import { mkdir, readFile, writeFile } from "node:fs/promises";
import { createServer } from "node:http";

import {
  commitRepository,
  openDashboard,
  runJson,
  main,
  runMidwatch,
  startScriptedSession,
  clickButton,
  waitForText,
} from "./fixture.js";

const buildScript = (...all) => `[[reply]]\nsteps = [${all.join(", ")}]`;

await main({
  async answering_a_permission_request_resumes_the_turn(page) {
    await openDashboard(page);
    await waitForText(page, "Nothing needs you");
    await writeFile("greeting", "helo\n");
    const script = buildScript(
      '{ write = { path = "greeting", text = "hello\\n" } }',
      '{ run = "touch denied" }',
      '{ run = "touch allowed" }',
      '{ say = "All **done**." }',
    );
    const options = ["--permissions", "approve-reads", "--verify", "test -e allowed"];
    await startScriptedSession(script, "Mend the greeting", ...options);

    await waitForText(page.locator(".removed"), "-helo");
    await clickButton(page, "Allow");
    await waitForText(page.locator("pre"), "touch denied");
    await page.keyboard.type("jd");
    await waitForText(page.locator("pre"), "touch allowed");
    await clickButton(page, "Allow");
    await waitForText(page, "`test -e allowed` passed");
    assert.equal(await readFile("greeting", "utf8"), "hello\n");
    await assert.rejects(readFile("denied"));

    await page.getByText("Mend the greeting").click();
    await waitForText(page.locator("strong"), "done");
    await waitForText(page, "check passed");
  },

  async transcript_survives_a_daemon_restart_without_losing_text(page) {
    const gated = buildScript('{ say = "before " }', '{ wait_for = "gate" }', '{ say = "after" }');
    const id = await startScriptedSession(gated.replace("steps", 'when = "go"\nsteps'), "go");
    await openDashboard(page, `#/session/${id}`);
    await waitForText(page, "before");
    await page.getByLabel("Reply to the agent").fill("typed meanwhile");

    process.kill((await runJson("daemon", "status")).pid, "SIGKILL");
    await writeFile("gate", "");
    await waitForText(page, "unchecked");
    await runMidwatch("daemon", "restart");
    await clickButton(page, "Send");
    await waitForText(page.locator(".prose"), "typed meanwhile");
    await page.locator(".unparsed").first().waitFor({ state: "detached" });
    assert.deepEqual(await page.locator(".prose").allInnerTexts(), [
      "before after",
      "typed meanwhile",
    ]);
  },

  async agent_output_is_never_rendered_as_markup(page) {
    const hits = [];
    const server = createServer((request, response) =>
      response.end(String(hits.push(request.url))),
    );
    await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve).unref());
    const remote = `http://127.0.0.1:${server.address().port}`;
    const markup = `<img src="${remote}/html" onerror="window.ran = 1"><script>window.ran = 1</script>`;
    const text = `${markup}\n\n[link](javascript:window.ran=1) ![picture](${remote}/image) **end**`;
    const script = buildScript(`{ say = '''${text}''' }`, `{ run = '''${markup}''' }`);
    const id = await startScriptedSession(script, markup);
    await openDashboard(page);
    await waitForText(page.locator(".card pre"), markup);
    await page.goto(page.url().replace(/#.*|$/, `#/session/${id}`));
    await waitForText(page.locator("strong"), "end");
    await waitForText(page.locator(".prose"), markup);
    await page.getByText("link", { exact: true }).click();

    assert.equal(await page.locator("main :is(img, script)").count(), 0);
    const links = await page.locator(".prose a").evaluateAll((all) => all.map((link) => link.href));
    assert.deepEqual(links, [`${remote}/image`]);
    assert.equal(await page.evaluate(() => window.ran), undefined);

    // If markup is ever injected, the Content Security Policy must block it.
    const injected = page.evaluate((html) => (document.body.innerHTML = html), markup);
    await assert.rejects(injected, /TrustedHTML/);
    const blockedDirective = await page.evaluate((address) => {
      new Image().src = address;
      return new Promise((resolve) => {
        addEventListener("securitypolicyviolation", ({ effectiveDirective, blockedURI }) => {
          if (blockedURI === address) resolve(effectiveDirective);
        });
      });
    }, `${remote}/script`);
    assert.deepEqual([blockedDirective, hits], ["img-src", []]);
  },

  async login_link_is_single_use_and_the_token_does_not_leak(page) {
    const link = await openDashboard(page);
    await waitForText(page, "Nothing needs you");
    const { origin } = new URL(link);
    assert.equal(page.url(), `${origin}/`);
    await page.reload();
    await waitForText(page, "Nothing needs you");

    const token = await page.evaluate(() => localStorage.getItem("token"));
    const cookies = await page.context().cookies();
    const log = await readFile("../home/daemon.log", "utf8");
    for (const text of [link, JSON.stringify(cookies), log, await page.content()]) {
      assert.ok(!text.includes(token));
    }
    for (const address of [link, origin, `${origin}/assets/app.js`, `${origin}/openapi.json`]) {
      assert.equal((await fetch(address)).status, 401, address);
    }
    const withCookie = await page.request.post(`${origin}/v1/inbox.list`, { data: {} });
    assert.equal(withCookie.status(), 401);
    const foreign = await page.request.get(origin, { headers: { origin: "http://other.test" } });
    assert.equal(foreign.status(), 403);
    const rebound = await page.request.get(origin, { headers: { host: "other.test" } });
    assert.equal(rebound.status(), 403);
  },

  async task_can_be_approved_reviewed_and_merged(page) {
    await commitRepository();
    await writeFile("../task.toml", buildScript('{ write = { path = "answer", text = "42\\n" } }'));
    const work = ["--agent", "scripted", "--script", "../task.toml", "--verify", "test -e answer"];
    const first = await runMidwatch("task", "add", "Find the answer", ...work, "--needs-approval");
    await runMidwatch("task", "add", "Find the question", ...work, "--draft", "--after", first);
    await openDashboard(page);
    await clickButton(page, "Allow");
    await waitForText(page, "`test -e answer`: fixed");
    assert.equal(await page.locator(".row").count(), 1, "the task's session has no row of its own");

    await page.keyboard.press("3");
    await clickButton(page, "Graph");
    await page.locator(".edge").waitFor({ state: "attached" });
    await page.locator(".node").getByText("Find the answer").click();
    await waitForText(page.locator(".added"), "+42");
    await clickButton(page, "Merge");
    await waitForText(page, "merged into main");
    assert.equal(await readFile("answer", "utf8"), "42\n");
    await page.getByRole("link", { name: "Usage" }).click();
    await waitForText(page.locator(".ranking"), "Find the answer");
  },

  async workflow_question_can_be_answered_on_the_timeline(page) {
    await runMidwatch("workflow", "init", "flow", "--language", "shell");
    const program = `name=$(midwatch step ask name "Which name?")
      midwatch step run greet "echo hello $name > greeting"`;
    await writeFile("flow/main.sh", program);
    const run = await runMidwatch("workflow", "run", "flow", "--agent", "scripted", "--detach");
    await openDashboard(page, "#/workflows");
    await page.locator(`a[href$="${run}"]`).click();
    await page.getByLabel("Your answer").fill("heron");
    await page.keyboard.press("Enter");
    await waitForText(page.locator("header"), "done");
    await waitForText(page.locator(".timeline summary"), "greet");
    assert.equal(await readFile("greeting", "utf8"), "hello heron\n");
  },

  async wakes_are_rendered_and_a_worker_can_be_stopped(page) {
    await mkdir("../home/agents/watcher", { recursive: true });
    await writeFile("../home/agents/watcher/AGENT.md", "---\nprovider: scripted\n---\nWatch.");
    await writeFile("../home/agents/watcher/HEARTBEAT.md", "Look at the build.");
    await runMidwatch("run", "hello", "--agent", "watcher");
    await openDashboard(page, "#/wakes");
    await page.locator(".allowed").first().waitFor();
    await runMidwatch("heartbeat", "wake", "watcher");
    await page.locator('.wake[title$="wake sent"]').waitFor();

    await page.getByRole("link", { name: "Workers" }).click();
    page.on("dialog", (dialog) => dialog.accept());
    await clickButton(page, "Stop");
    await waitForText(page, "A worker runs one live session");
  },

  async long_transcript_opens_at_the_end_and_loads_earlier_events(page) {
    const pairs = Array.from({ length: 150 }, (_, n) => `{ think = "." }, { say = "line ${n};" }`);
    const id = await startScriptedSession(buildScript(...pairs), "Count");
    await runMidwatch("await", id);
    await openDashboard(page, `#/session/${id}`);
    await waitForText(page, "line 149;");
    assert.equal(await page.getByText("line 0;").count(), 0);
    await clickButton(page, "Show earlier");
    await waitForText(page, "line 0;");
    assert.equal(await page.getByText(/^line \d+;$/).count(), 150);
  },
});
