#!/bin/sh
# A minimal implementation of yield.v1, for test skills that have no SDK.
read -r journal <"$YIELD_JOURNAL"
head=${journal%%,\"entries\":*}
rest=$journal
taken=0

# Requests a step, given its id, kind and payload, unless the journal has its result.
step() {
    taken=$((taken + 1))
    case $rest in
    *\"request_id\"*) rest=${rest#*\"request_id\"} ;;
    *)
        printf '{"type":"request","envelope":%s,"protocol":"yield.v1","sequence":%s,' "$head" "$taken"
        printf '"request":{"id":"%s","kind":"%s","payload":%s}}}\n' "$1" "$2" "$3"
        exit
        ;;
    esac
}

# Completes the run, given whether its single requirement passed.
finish() {
    printf '{"type":"terminal","terminal":{"status":"completed","result":%s},' "$taken"
    printf '"requirements":[{"claim":"it works","passed":%s}]}\n' "$1"
}
