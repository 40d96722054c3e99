#!/bin/sh
expect() {
    actual=$(sh greet.sh "$1")
    if [ "$actual" != "$2" ]; then
        echo "greet.sh '$1' printed '$actual', expected '$2'"
        exit 1
    fi
}

expect Ada "Hello, Ada"
expect "" "Hello, world"
echo "2 tests passed"
