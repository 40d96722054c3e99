#!/usr/bin/env bash
# Finds out why a build fails, has an agent fix the cause, and proves that the tests were left alone.
set -euo pipefail

build=$(midwatch step input build || echo 'make test')
tests=$(midwatch step input tests || echo tests)

run_build() {
    midwatch step run --retry-safe --timeout 1h "$1" "exec 2>&1; $build"
}

# A digest of the tests as they are, committed or not.
hash_tests() {
    local quoted="'${tests//\'/\'\\\'\'}'"
    midwatch step run --retry-safe "$1" "
        git rev-parse --git-dir >/dev/null && {
            git ls-files --stage -- $quoted
            git diff -- $quoted
            git ls-files --others --exclude-standard --full-name -- $quoted | git hash-object --stdin-paths
        } | git hash-object --stdin"
}

if output=$(run_build build); then
    midwatch step 'done' '{"repaired": false, "cause": "none"}'
    exit
fi
before=$(hash_tests tests-before)

cause=$(midwatch step agent diagnose --session repair --schema cause.json \
    "The build \`$build\` fails. Find out why, and change nothing yet. The end of its output:

$(tail -c 8000 <<<"$output")")
if [ "$cause" != code ]; then
    midwatch step block "the cause is in the $cause, which is for a person to change"
fi

summary=$(midwatch step agent fix --json --session repair --check "$build" \
    "Fix the cause, with the smallest change that is right. Do not edit $tests. Say what you changed.")

after=$(hash_tests tests-after)
midwatch step require 'the tests are unchanged' test "$before" = "$after"
midwatch step 'done' "{\"repaired\": true, \"cause\": \"code\", \"summary\": $summary}"
