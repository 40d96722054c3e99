// The browser's side of `dev/bench/run large_home`. It prints milliseconds, as JSON.

import { openDashboard, runJson, main, runMidwatch, waitForText } from "./fixture.js";

const getQuantile = (samples, fraction) =>
  samples.toSorted((a, b) => a - b)[Math.floor(samples.length * fraction)];

/** Runs in each new page. */
function installObserver() {
  const seen = new Set();
  window.delays = [];
  window.painted = new Promise((resolve) => {
    new MutationObserver(() => {
      const now = Date.now();
      if (document.querySelector("main h1")) {
        requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
      }
      const newest = document.querySelector(".transcript > :last-child .prose")?.textContent;
      for (const timestamp of newest?.match(/\d{13}/g) ?? []) {
        if (!seen.has(timestamp)) window.delays.push(now - Number(timestamp));
        seen.add(timestamp);
      }
    }).observe(document, { childList: true, characterData: true, subtree: true });
  });
}

async function measurePageLoad(page) {
  const samples = [];
  for (let round = 0; round < 11; round++) {
    await page.reload();
    samples.push(await page.evaluate(() => window.painted));
  }
  return getQuantile(samples, 0.5);
}

const navigateTo = (page, route) => page.evaluate((route) => (location.hash = `#/${route}`), route);

async function resolveRoute(named) {
  const [kind, name] = named.split("/");
  return `${kind}/${(await runJson("status", name)).id}`;
}

await main({
  async pages(page) {
    await page.addInitScript(installObserver);
    await openDashboard(page);
    const sections = ["overview", "sessions", "tasks", "tasks/graph", "workflows", "wakes"];
    const runs = [
      "session/usual",
      "session/long",
      "task/whole",
      "task/proven",
      "workflow/marathon",
    ];
    const timings = {};
    for (const route of [...sections, "workers", "usage", ...runs]) {
      await navigateTo(page, runs.includes(route) ? await resolveRoute(route) : route);
      timings[route] = await measurePageLoad(page);
    }
    console.log(JSON.stringify(timings));
  },

  async chunks(page) {
    await page.addInitScript(installObserver);
    await openDashboard(page);
    await runMidwatch("run", "tell the time", "--agent", "clock", "--name", "clock");
    await navigateTo(page, await resolveRoute("session/clock"));
    await waitForText(page.locator("h1"), "clock");
    await page.evaluate(() => (window.delays = []));
    await runMidwatch("send", "clock", "again");
    const delays = await page.evaluate(() => window.delays);
    if (delays.length < 390) throw new Error(`only ${delays.length} chunks were seen`);
    const quantiles = {
      median: getQuantile(delays, 0.5),
      "99th percentile": getQuantile(delays, 0.99),
    };
    console.log(JSON.stringify(quantiles));
  },
});
