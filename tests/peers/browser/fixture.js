// Runs Chromium on the dashboard of the test environment that started this process.

import { exec, execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { delimiter, join } from "node:path";
import { promisify } from "node:util";

import { chromium } from "playwright-core";

const { SYSTEM_PATH } = process.env;

/** Runs `midwatch`, and returns its stdout. Exit code 20 (needs input) is not an error. */
export async function runMidwatch(...args) {
  const running = promisify(execFile)("midwatch", args, { maxBuffer: 1 << 28 });
  const ended = await running.catch((error) => (error.code === 20 ? error : Promise.reject(error)));
  return ended.stdout.trim();
}

export const runJson = async (...args) => JSON.parse(await runMidwatch(...args, "--json"));

export const commitRepository = () =>
  promisify(exec)(`git init -qb main && git config user.name test &&
    git config user.email test@example.invalid && git commit -qm start --allow-empty`);

/** Starts a session of the scripted agent with `script`, and returns the session id. */
export async function startScriptedSession(script, prompt, ...options) {
  const file = `../${crypto.randomUUID()}.toml`;
  await writeFile(file, script);
  return runMidwatch(
    "run",
    prompt,
    "--agent",
    "scripted",
    "--script",
    file,
    "--detach",
    ...options,
  );
}

/** Runs the scenario that the command line names, in a browser that is not yet logged in. */
export async function main(scenarios) {
  const candidates = SYSTEM_PATH.split(delimiter).map((directory) => join(directory, "chromium"));
  const executablePath = candidates.find(existsSync);
  if (!executablePath) throw new Error("chromium was not found in SYSTEM_PATH");
  const env = { ...process.env, PATH: SYSTEM_PATH };
  const browser = await chromium.launch({ executablePath, env });
  const page = await (await browser.newContext()).newPage();
  page.setDefaultTimeout(60_000);
  const errors = [];
  page.on("pageerror", (error) => errors.push(error));
  try {
    await scenarios[process.argv[2]](page);
  } catch (error) {
    errors.push(error, await page.locator("body").innerText());
  }
  await browser.close();
  if (errors.length > 0) throw new AggregateError(errors);
}

export async function openDashboard(page, hash = "") {
  const { url } = await runJson("ui");
  await page.goto(url + hash);
  return url;
}

export const waitForText = (scope, text) => scope.getByText(text).first().waitFor();

export const clickButton = (scope, name) =>
  scope.getByRole("button", { name, exact: true }).click();
