"""Runs COUNT steps of `sh -c true` in DBOS, on SQLite in WAL mode, and prints the seconds."""

import sqlite3
import subprocess
import sys
import time
from contextlib import closing

from dbos import DBOS

count, database = int(sys.argv[1]), sys.argv[2]
with closing(sqlite3.connect(database)) as connection:
    connection.execute("PRAGMA journal_mode=WAL")
DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{database}", "log_level": "ERROR"})


@DBOS.step()
def step() -> tuple[int, str, str]:
    done = subprocess.run(["/bin/sh", "-c", "true"], capture_output=True, text=True, check=False)
    return done.returncode, done.stdout, done.stderr


@DBOS.workflow()
def steps() -> float:
    start = time.perf_counter()
    for _ in range(count):
        step()
    return time.perf_counter() - start


DBOS.launch()
print(steps())
DBOS.destroy()
