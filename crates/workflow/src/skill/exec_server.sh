#!/bin/sh
# Runs its arguments once for each line on standard input, a socket, and replies with the exit code.
while read -r _; do
    "$@" </dev/null
    echo "$?" >&0
done
