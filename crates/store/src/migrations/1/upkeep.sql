-- One row, from when the database has taken in all the logs of its home. Without it, it is new.
CREATE TABLE upkeep (
    -- The recent sweeps for old work, which tell how much time has passed for certain.
    sweeps TEXT NOT NULL
) STRICT;

-- The sessions and workflow runs that have worked for a task. They are kept as long as it is.
CREATE TABLE task_helpers (
    helper TEXT NOT NULL,
    task   TEXT NOT NULL,
    PRIMARY KEY (helper, task)
) STRICT, WITHOUT ROWID;
