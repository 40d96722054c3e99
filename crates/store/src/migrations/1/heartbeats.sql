-- Times are in milliseconds since 1970.

-- The sessions that take wakes.
CREATE TABLE wake_states (
    position  INTEGER PRIMARY KEY,
    session   TEXT NOT NULL UNIQUE,
    agent     TEXT NOT NULL,
    workspace TEXT NOT NULL,
    scope     TEXT NOT NULL,
    provider  TEXT NOT NULL,
    -- Whether scheduled wakes go to it.
    scheduled INTEGER NOT NULL,
    state     TEXT NOT NULL,
    -- When the scheduler next looks at it; NULL while there is nothing to wait for.
    due       INTEGER,
    -- Rises whenever a look is asked for, so that one under way cannot overwrite the request.
    nudges    INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE UNIQUE INDEX wake_states_scheduled ON wake_states (workspace, agent) WHERE scheduled;
CREATE INDEX wake_states_by_workspace ON wake_states (workspace, agent);
CREATE INDEX wake_states_by_agent ON wake_states (agent);
CREATE INDEX wake_states_by_due ON wake_states (due) WHERE due IS NOT NULL;

CREATE TABLE wake_events (
    position INTEGER PRIMARY KEY,
    id       TEXT NOT NULL UNIQUE,
    -- The key of the request, and of its prompt.
    key      TEXT NOT NULL UNIQUE,
    at       INTEGER NOT NULL,
    agent    TEXT NOT NULL,
    session  TEXT,
    snapshot TEXT NOT NULL,
    -- Set from just before the prompt is sent until the outcome is known.
    pending  INTEGER NOT NULL,
    -- How the turn ended. That can be known before the outcome is written.
    reply    TEXT,
    event    TEXT NOT NULL
) STRICT;
CREATE INDEX wake_events_by_time ON wake_events (at);
CREATE INDEX wake_events_by_agent ON wake_events (agent);
CREATE INDEX wake_events_by_session ON wake_events (session);
CREATE INDEX wake_events_by_snapshot ON wake_events (snapshot);
CREATE INDEX wake_events_pending ON wake_events (agent) WHERE pending;

-- Each agent's wakes of the last day. The daily cap must not depend on how long events are kept.
CREATE TABLE wake_tally (
    agent TEXT NOT NULL,
    at    INTEGER NOT NULL
) STRICT;
CREATE INDEX wake_tally_by_agent ON wake_tally (agent, at);

-- What sessions have yet to be told. A row stays a while after that, so that a repeat is known.
CREATE TABLE wake_news (
    position INTEGER PRIMARY KEY,
    key      TEXT NOT NULL UNIQUE,
    session  TEXT NOT NULL,
    news     TEXT NOT NULL,
    -- The wake that last set out with it.
    wake     TEXT,
    told_at  INTEGER
) STRICT;
CREATE INDEX wake_news_untold ON wake_news (session) WHERE told_at IS NULL;
CREATE INDEX wake_news_told ON wake_news (told_at) WHERE told_at IS NOT NULL;

-- What was last said on a topic that must be raised only once.
CREATE TABLE wake_marks (
    topic TEXT PRIMARY KEY,
    mark  TEXT NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE policy_snapshots (
    position INTEGER PRIMARY KEY,
    id       TEXT NOT NULL UNIQUE,
    agent    TEXT,
    digest   TEXT,
    snapshot TEXT NOT NULL
) STRICT;

CREATE TABLE policy_revisions (
    position INTEGER PRIMARY KEY,
    id       TEXT NOT NULL UNIQUE,
    -- The key of the request that made it.
    key      TEXT UNIQUE,
    path     TEXT NOT NULL,
    digest   TEXT,
    snapshot TEXT NOT NULL REFERENCES policy_snapshots (id),
    revision TEXT NOT NULL,
    -- The file's own bytes, which after a hand edit need not be text.
    body     BLOB
) STRICT;
CREATE INDEX policy_revisions_by_path ON policy_revisions (path);
CREATE INDEX policy_revisions_by_snapshot ON policy_revisions (snapshot);

-- What the `session.health` hook last heard of each session.
CREATE TABLE health_reports (
    session TEXT PRIMARY KEY,
    told    TEXT NOT NULL
) STRICT, WITHOUT ROWID;
