-- The sessions that have tools. A row comes before its session, and holds its place in the budget.
CREATE TABLE members (
    position  INTEGER PRIMARY KEY,
    -- The key of the request that opens the session.
    key       TEXT NOT NULL UNIQUE,
    session   TEXT UNIQUE,
    workspace TEXT NOT NULL,
    lineage   TEXT NOT NULL,
    parent    TEXT AS (lineage ->> 'parent'),
    role      TEXT AS (lineage ->> 'role'),
    -- The task that it works for. For a coordinator, the last that it did something about.
    task      TEXT,
    -- Whether the daemon opened it for a run of that task, and so gives it all its prompts.
    is_runner INTEGER NOT NULL,
    -- active, ending or ended
    standing  TEXT NOT NULL DEFAULT 'active',
    -- Why it is no longer active.
    cause     TEXT,
    -- How often a coordinator was reminded of its runs since it last did something about one.
    reminders INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE INDEX members_by_task ON members (task) WHERE task IS NOT NULL;
CREATE INDEX members_by_parent ON members (parent) WHERE parent IS NOT NULL;
CREATE INDEX members_active ON members (workspace) WHERE standing = 'active';
CREATE INDEX members_ending ON members (key) WHERE standing = 'ending';
CREATE UNIQUE INDEX one_coordinator ON members (workspace)
    WHERE role = 'coordinator' AND standing != 'ended';

-- What members have yet to be told.
CREATE TABLE mail (
    position INTEGER PRIMARY KEY,
    session  TEXT NOT NULL,
    letter   TEXT NOT NULL,
    -- The key of the prompt that it is on its way in.
    batch    TEXT
) STRICT;
CREATE INDEX mail_by_session ON mail (session);

-- The unassigned runs that a session was woken for. It is woken once for each.
CREATE TABLE offers (
    run     TEXT NOT NULL,
    session TEXT NOT NULL,
    PRIMARY KEY (run, session)
) STRICT, WITHOUT ROWID;

-- The unassigned task that each claim of a session got.
CREATE TABLE loans (
    key  TEXT PRIMARY KEY,
    task TEXT NOT NULL
) STRICT, WITHOUT ROWID;

-- The tasks that a session created or claimed for a child to do.
CREATE TABLE child_tasks (
    position  INTEGER PRIMARY KEY,
    task      TEXT NOT NULL UNIQUE,
    -- The task whose branch its work is merged into.
    whole     TEXT,
    -- The session that directs it. NULL while nobody holds the run of `whole`.
    owner     TEXT,
    workspace TEXT NOT NULL,
    -- Whether it is an unassigned task, which is the owner's for one claim only.
    is_lent   INTEGER NOT NULL,
    is_live   INTEGER NOT NULL DEFAULT 1
) STRICT;
CREATE INDEX child_tasks_by_whole ON child_tasks (whole) WHERE whole IS NOT NULL;
CREATE INDEX child_tasks_by_owner ON child_tasks (owner) WHERE owner IS NOT NULL;
CREATE INDEX child_tasks_live ON child_tasks (workspace) WHERE is_live;

CREATE TABLE channels (
    id     TEXT PRIMARY KEY,
    -- How many messages it has.
    length INTEGER NOT NULL DEFAULT 0
) STRICT, WITHOUT ROWID;

CREATE TABLE messages (
    position  INTEGER PRIMARY KEY,
    -- The key of the request that sent it.
    key       TEXT NOT NULL UNIQUE,
    channel   TEXT NOT NULL,
    sender    TEXT,
    recipient TEXT,
    message   TEXT NOT NULL
) STRICT;
CREATE INDEX messages_by_channel ON messages (channel);

-- The messages that a session has been given, each by the call or the prompt with this key.
CREATE TABLE readings (
    session  TEXT NOT NULL,
    channel  TEXT NOT NULL,
    position INTEGER NOT NULL,
    key      TEXT NOT NULL,
    PRIMARY KEY (session, channel, position)
) STRICT, WITHOUT ROWID;
CREATE INDEX readings_by_key ON readings (key);

-- Each time that a coordinator is considered for a run.
CREATE TABLE coordinator_decisions (
    position  INTEGER PRIMARY KEY,
    -- Empty for a global task.
    workspace TEXT NOT NULL,
    task      TEXT NOT NULL,
    run       TEXT NOT NULL,
    cause     TEXT NOT NULL,
    -- NULL until it is made.
    decision  TEXT
) STRICT;
CREATE INDEX decisions_by_task ON coordinator_decisions (task);
CREATE UNIQUE INDEX decisions_due ON coordinator_decisions (workspace, run) WHERE decision IS NULL;

-- How many of a workspace's coordinators were lost since work was last completed there.
CREATE TABLE coordinator_losses (
    workspace TEXT PRIMARY KEY,
    count     INTEGER NOT NULL,
    last_at   TEXT NOT NULL,
    cause     TEXT NOT NULL
) STRICT;
