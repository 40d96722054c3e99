-- The index of sessions. Their logs are the truth; `indexed_seq` says how much of one is here.
CREATE TABLE sessions (
    position    INTEGER PRIMARY KEY,
    id          TEXT NOT NULL UNIQUE,
    name        TEXT,
    agent       TEXT NOT NULL,
    -- The key of the request that opened it.
    key         TEXT NOT NULL UNIQUE,
    -- Set before the log grows or a worker starts, so that a new daemon knows where to look.
    unsettled   INTEGER NOT NULL DEFAULT 1,
    -- When its last turn ended, in milliseconds since 1970; NULL while one is open.
    ended_at    INTEGER,
    indexed_seq INTEGER NOT NULL DEFAULT 0,
    presence    TEXT NOT NULL DEFAULT 'live',
    -- The last turn that is open, else the newest.
    usual_turn  INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE INDEX sessions_by_name ON sessions (name) WHERE name IS NOT NULL;
CREATE INDEX sessions_by_agent ON sessions (agent);
CREATE INDEX sessions_by_end ON sessions (ended_at);
CREATE INDEX sessions_unsettled ON sessions (id) WHERE unsettled;

CREATE TABLE turns (
    session  TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    number   INTEGER NOT NULL,
    snapshot TEXT NOT NULL,
    PRIMARY KEY (session, number)
) STRICT;

CREATE INDEX turns_stalled ON turns (session) WHERE snapshot ->> '$.result.error.code' = 'stalled';

CREATE TABLE inbox (
    position INTEGER PRIMARY KEY,
    id       TEXT NOT NULL UNIQUE,
    item     TEXT NOT NULL,
    -- What the item is about. Items of one topic are closed together.
    topic    TEXT NOT NULL,
    session  TEXT,
    -- When it lapses by itself, in milliseconds since 1970.
    until    INTEGER NOT NULL,
    -- How it was closed; NULL while it is open.
    outcome  TEXT
) STRICT;
CREATE INDEX inbox_waiting ON inbox (position, until, session, outcome) WHERE outcome IS NULL;
CREATE INDEX inbox_open ON inbox (topic) WHERE outcome IS NULL;

-- Hooks that are due. A row goes once its command has run.
CREATE TABLE hook_calls (
    position INTEGER PRIMARY KEY,
    command  TEXT NOT NULL,
    input    TEXT NOT NULL
) STRICT;

CREATE TABLE alarms (
    alarm   TEXT PRIMARY KEY,
    -- Milliseconds since 1970.
    due     INTEGER NOT NULL,
    -- Rises each time that the alarm is moved.
    version INTEGER NOT NULL DEFAULT 0,
    -- When that was, by which a new daemon tells that the clock was set back.
    set_at  INTEGER NOT NULL
) STRICT;
CREATE INDEX alarms_by_due ON alarms (due);

-- The sessions and workflow runs that are being made, and have no row yet.
CREATE TABLE drafts (
    draft TEXT PRIMARY KEY
) STRICT, WITHOUT ROWID;
