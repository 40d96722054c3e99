/**
 * Write a Midwatch workflow in JavaScript or TypeScript. Requires Node.js 26 or later.
 *
 * The program reruns from the start each time that the run resumes, and receives the recorded
 * results of its earlier steps. It must therefore request the same steps each time: read the clock,
 * files and the network only in steps.
 */

export type Json = null | boolean | number | string | Json[] | { [key: string]: Json };

/** The result of a command. A stream over 1 MiB has only its head, its tail and a file name. */
export interface CommandResult {
  exitCode: number;
  stdout: string;
  stderr: string;
  timedOut: boolean;
  /** Whether the command exited with code 0. */
  ok: boolean;
}

export interface RunOptions {
  /** In seconds, 600 by default. */
  timeout?: number;
  /** Whether the command may be rerun without confirmation after an interruption. */
  retrySafe?: boolean;
}

export interface AgentOptions {
  context?: unknown;
  /** A JSON Schema that the result must match. */
  schema?: object;
  agent?: string;
  /** Steps with the same session name share a conversation. */
  session?: string;
  /** A shell command that must pass before the result is accepted. */
  check?: string;
}

/** The steps that a workflow can request. Steps in one `Promise.all` need different ids. */
export interface Context {
  /** The JSON that the run was started with, or null. */
  readonly input: Json;
  /** Runs a shell command in the directory where the run was started. */
  run(id: string, command: string, options?: RunOptions): Promise<CommandResult>;
  /** Gives `instruction` to an agent, and returns its result. */
  agent<T = Json>(id: string, instruction: string, options?: AgentOptions): Promise<T>;
  /** Asks the user `question`. If `options` is not empty, the answer is one of them. */
  ask(id: string, question: string, options?: string[]): Promise<string>;
  /** Waits for `duration`, in seconds or as text such as "1h30m", across restarts. */
  sleep(id: string, duration: number | string): Promise<void>;
  /** Records `claim` as passed if `holds` is true, and otherwise ends the run as failed. */
  require(holds: boolean, claim: string, evidence?: unknown): Promise<void>;
  /** Ends the run as blocked: it cannot continue. */
  block(reason: string): Promise<never>;
  /** Ends the run as refused: it should not continue. */
  refuse(reason: string): Promise<never>;
}

/** Runs `main` as the workflow. Its return value is the run's result. */
export function workflow(main: (context: Context) => unknown): Promise<never>;
