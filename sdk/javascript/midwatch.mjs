// The JavaScript SDK of Midwatch workflows. midwatch.d.mts describes it.
import { connect } from "node:net";

/** @type {import("node:net").Socket[]} */
const idleConnections = [];

/**
 * @param {unknown} message
 * @returns {Promise<any>}
 */
function sendCall(message) {
  const line = `${JSON.stringify(message)}\n`;
  const connection = idleConnections.pop() ?? openConnection();
  connection.write(line);
  const { promise, resolve } = Promise.withResolvers();
  let reply = "";
  /** @param {string} chunk */
  const readChunk = (chunk) => {
    reply += chunk;
    if (!chunk.endsWith("\n")) return;
    idleConnections.push(connection.off("data", readChunk).unref());
    resolve(JSON.parse(reply));
  };
  connection.on("data", readChunk).ref();
  return promise;
}

function openConnection() {
  const address = process.env.MIDWATCH_STEP_SOCKET;
  if (address === undefined) {
    throw new Error("This is a workflow. Start it with `midwatch workflow run`.");
  }
  // If the driver exits, exit too, so that no error handler continues without it.
  return connect(address)
    .setEncoding("utf8")
    .on("close", () => process.exit(1));
}

/**
 * The ids of the steps that have not been awaited.
 * @type {Map<Promise<unknown>, string>}
 */
const unawaited = new Map();

/**
 * A step's result. Every way of waiting for it, including `await`, calls its `then` method.
 * @extends {Promise<any>}
 */
class Step extends Promise {
  /** @type {Promise<any>["then"]} */
  then(resolved, rejected) {
    unawaited.delete(this);
    return super.then(resolved, rejected);
  }
}

/**
 * @param {object} ending
 * @returns {Promise<never>}
 */
async function end(ending) {
  await sendCall({ end: ending });
  return process.exit(0);
}

/** @type {typeof import("./midwatch.d.mts").workflow} */
export async function workflow(main) {
  // Steps need not be awaited one by one, but each must wait for all earlier requirements.
  /** @type {Promise<unknown>} */
  let barrier = Promise.resolve();
  const result = await main({
    input: await sendCall("input"),
    run: (id, command, { timeout, retrySafe } = {}) =>
      step(
        { id, kind: "run_command" },
        { command, timeout_seconds: timeout, retry_safe: retrySafe },
        ({ exit_code, stdout, stderr, timed_out }) => ({
          exitCode: exit_code,
          stdout,
          stderr,
          timedOut: !!timed_out,
          ok: exit_code === 0,
        }),
      ),
    agent: (id, instruction, { schema, context, agent, session, check } = {}) =>
      step(
        { id, kind: "agent_task", output_schema: schema },
        { instruction, context, agent, session, check },
        (result) => result,
      ),
    ask: (id, question, options = []) =>
      step(
        { id, kind: "ask_user" },
        { question, options: options.map((value) => ({ value })) },
        ({ value }) => value,
      ),
    sleep: (id, duration) => step({ id, kind: "sleep" }, { duration }, () => {}),
    async require(holds, claim, evidence) {
      // Any object is truthy: a promise that was not awaited, or the result of a failed command.
      if (typeof holds === "object" && holds !== null) {
        const error = new TypeError(`require("${claim}") takes a boolean, such as result.ok`);
        barrier = Promise.reject(error);
      }
      barrier = barrier.then(() => sendCall({ require: { claim, passed: !!holds, evidence } }));
      await barrier;
    },
    block: (reason) => endAfterRequirements({ status: "blocked", reason }),
    refuse: (reason) => endAfterRequirements({ status: "refused", reason }),
  });
  const [unawaitedId] = unawaited.values();
  if (unawaitedId !== undefined) throw new Error(`the step "${unawaitedId}" was never awaited`);
  return endAfterRequirements({ status: "completed", result });

  /**
   * @param {{ id: string, kind: string, output_schema?: object }} request
   * @param {object} payload
   * @param {(result: any) => unknown} read
   */
  function step(request, payload, read) {
    const result = barrier.then(() => sendCall({ step: { ...request, payload } })).then(read);
    const trackedResult = new Step((resolve) => resolve(result));
    unawaited.set(trackedResult, request.id);
    return trackedResult;
  }

  /** @param {object} ending */
  function endAfterRequirements(ending) {
    const ended = barrier.then(() => end(ending));
    barrier = ended;
    return ended;
  }
}
