"""Prints the number of jobs per second that a DBOS queue on SQLite enqueues, runs and records.

Usage: dbos_jobs.py DATABASE CLIENTS JOBS
"""

import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from dbos import DBOS

database, clients, jobs = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
with closing(sqlite3.connect(database)) as connection:
    connection.execute("PRAGMA journal_mode = WAL")

DBOS(
    config={
        "name": "bench",
        "system_database_url": f"sqlite:///{database}",
        "log_level": "ERROR",
    }
)


@DBOS.workflow()
def job() -> None:
    """Does nothing, so that only the queue is timed."""


def count_completed() -> int:
    with closing(sqlite3.connect(database)) as connection:
        sql = "SELECT count(*) FROM workflow_status WHERE status = 'SUCCESS'"
        return int(connection.execute(sql).fetchone()[0])


def run(count: int) -> float:
    """No client waits for its job's result, which is the quickest way to use the queue."""
    goal, start = count_completed() + count, time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda _: queue.enqueue(job), range(count)))
    while count_completed() < goal:
        time.sleep(0.02)
    return count / (time.perf_counter() - start)


DBOS.launch()
queue = DBOS.register_queue("jobs", polling_interval_sec=0.01)
run(clients)
print(run(jobs))
DBOS.destroy()
