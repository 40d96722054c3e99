-- The unattended workflow runs. Each one's log, in its workflow's folder, is the truth.
CREATE TABLE workflow_runs (
    position INTEGER PRIMARY KEY,
    id       TEXT NOT NULL UNIQUE,
    name     TEXT,
    -- The key of the request that started it.
    key      TEXT NOT NULL UNIQUE,
    -- Where its log is, and what its agent steps run with.
    charter  TEXT NOT NULL,
    -- What the daemon has to remember beyond the log.
    memo     TEXT NOT NULL,
    snapshot TEXT NOT NULL,
    is_open  INTEGER NOT NULL DEFAULT 1
) STRICT;
CREATE INDEX workflow_runs_by_name ON workflow_runs (name) WHERE name IS NOT NULL;
CREATE INDEX workflow_runs_open ON workflow_runs (is_open, snapshot ->> 'ended_at');

-- The conversations of a run's agent steps, each with the key that opens its session.
CREATE TABLE workflow_sessions (
    run          TEXT NOT NULL REFERENCES workflow_runs (id) ON DELETE CASCADE,
    conversation TEXT NOT NULL,
    key          TEXT NOT NULL,
    PRIMARY KEY (run, conversation)
) STRICT, WITHOUT ROWID;
