// Resolves the specifier "midwatch" to the SDK in this directory. Node loads this module before the
// workflow's program, through `--import`.
import { registerHooks } from "node:module";

const sdkUrl = new URL("midwatch.mjs", import.meta.url).href;

registerHooks({
  resolve: (specifier, context, nextResolve) =>
    specifier === "midwatch" ? { url: sdkUrl, shortCircuit: true } : nextResolve(specifier, context),
});
