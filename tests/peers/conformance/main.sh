#!/usr/bin/env bash
# Runs every kind of step, in the same order as main.py and main.mjs.
set -euo pipefail

who=$(midwatch step input who)
greeting=$(midwatch step run greet "echo 'héllo <$who> & co'" --timeout 30s --retry-safe)
midwatch step run fail 'echo oops >&2; exit 3' 2>/dev/null && code=0 || code=$?
midwatch step require 'a failure is a result' test "$code" = 3

midwatch step agent right 'Count' --context '{"n":2}' --schema count.json >../right &
midwatch step agent left "Say $greeting" --agent codex --session s --check true >../left &
wait
for number in 1 2; do
    midwatch step run again "echo $number" >/dev/null
done
midwatch step sleep nap 0.05
answer=$(midwatch step ask go "$(cat ../left) $(cat ../right)?" --option yes --option no)
midwatch step 'done' "{\"answer\": \"$answer\"}"
