"""Gives schemathesis the ids of real runs, so that it can check successful responses."""

import json
import os
import zlib

import schemathesis

REAL_VALUES = json.loads(os.environ["REAL_VALUES"])


@schemathesis.hook
def map_body(context, body):
    # A quarter of the bodies keep their generated ids.
    if not isinstance(body, dict) or zlib.crc32(repr(body).encode()) % 4 == 0:
        return body
    return {
        key: REAL_VALUES.get(key, value) if isinstance(value, str) else value
        for key, value in body.items()
    }
