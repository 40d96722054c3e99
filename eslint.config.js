import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["target/"] },
  js.configs.recommended,
  { ignores: ["crates/dashboard/"], languageOptions: { globals: globals.node } },
  {
    files: ["crates/dashboard/**", "tests/peers/browser/**"],
    languageOptions: { globals: globals.browser },
  },
];
