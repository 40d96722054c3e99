#!/bin/sh
# Has an agent mend a scratch copy of examples/mend until its test passes.
# Usage: sh examples/demo.sh [AGENT]. The default, `scripted`, needs no model or key.
set -eu
examples=$(cd "$(dirname "$0")" && pwd)

if [ -z "${MIDWATCH_BIN:-}" ]; then
    # The demo needs no container backend and no TLS, so it does not build them.
    (cd "$examples/.." && cargo build --locked --profile demo --no-default-features --target-dir target)
    MIDWATCH_BIN=$examples/../target/demo/midwatch
fi
midwatch() { "$MIDWATCH_BIN" "$@"; }

scratch=$(mktemp -d /tmp/midwatch-demo.XXXXXX)
name=${scratch##*/}
clean_up() {
    midwatch stop "$name" >/dev/null 2>&1 || true
    if [ "${MIDWATCH_HOME:-}" = "$scratch/home" ]; then midwatch daemon stop >/dev/null; fi
    rm -rf "$scratch"
}
trap clean_up EXIT

# A real agent uses your own home, where `midwatch init` may have installed its adapter.
set -- --agent "${1:-scripted}"
if [ "$2" = scripted ]; then
    export MIDWATCH_HOME="$scratch/home"
    set -- "$@" --script "$examples/mend.toml"
fi

cp -R "$examples/mend" "$scratch/mend"
cd "$scratch/mend"
git init --quiet
midwatch run "make the failing test pass" "$@" --name "$name" --verify "sh test.sh" --protect test.sh
