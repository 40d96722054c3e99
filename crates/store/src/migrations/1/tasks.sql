-- `entry` is the truth. The other columns are derived from it, for the indexes.
CREATE TABLE tasks (
    position  INTEGER PRIMARY KEY,
    id        TEXT NOT NULL UNIQUE,
    -- Empty for a global task.
    workspace TEXT NOT NULL,
    key       TEXT,
    name      TEXT,
    parent    TEXT,
    -- 0 is the most urgent.
    rank      INTEGER NOT NULL,
    status    TEXT NOT NULL,
    -- Set while its run can be claimed: its assignee and its workspace.
    lane      TEXT,
    -- Set while its run is held: `daemon`, a session's id or a token's digest.
    holder    TEXT,
    -- When its lease or its backoff ends, in milliseconds since 1970.
    due       INTEGER,
    is_unmerged  INTEGER NOT NULL DEFAULT 0,
    has_worktree INTEGER NOT NULL DEFAULT 0,
    -- Set once it has ended: when it last changed, or was found to be still of use.
    rests_since INTEGER,
    -- Whether its events were removed for their age. `rests_since` is then NULL.
    is_swept  INTEGER NOT NULL DEFAULT 0,
    entry     TEXT NOT NULL
) STRICT;
CREATE INDEX tasks_by_workspace ON tasks (workspace);
CREATE INDEX tasks_by_status ON tasks (status, position, workspace);
CREATE INDEX tasks_unmerged ON tasks (workspace) WHERE is_unmerged;
CREATE INDEX tasks_with_worktree ON tasks (workspace) WHERE has_worktree;
CREATE UNIQUE INDEX tasks_by_key ON tasks (workspace, key) WHERE key IS NOT NULL;
CREATE INDEX tasks_by_name ON tasks (name) WHERE name IS NOT NULL;
CREATE INDEX tasks_by_parent ON tasks (parent) WHERE parent IS NOT NULL;
CREATE INDEX tasks_by_lane ON tasks (lane, rank) WHERE lane IS NOT NULL;
CREATE INDEX tasks_by_holder ON tasks (holder) WHERE holder IS NOT NULL;
CREATE INDEX tasks_at_rest ON tasks (rests_since) WHERE rests_since IS NOT NULL;
CREATE INDEX tasks_by_due ON tasks (due) WHERE due IS NOT NULL;
CREATE INDEX tasks_by_end ON tasks (entry ->> '$.task.runs[#-1].ended_at')
    WHERE status IN ('completed', 'failed');

CREATE TABLE task_dependencies (
    dependency TEXT NOT NULL,
    dependent  TEXT NOT NULL,
    PRIMARY KEY (dependency, dependent)
) STRICT, WITHOUT ROWID;

CREATE TABLE task_events (
    -- The task's position.
    task   INTEGER NOT NULL,
    seq    INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (task, seq)
) STRICT, WITHOUT ROWID;

-- How the last tasks of a workspace failed, and how many in a row did so.
CREATE TABLE failure_streaks (
    workspace TEXT PRIMARY KEY,
    likeness  TEXT NOT NULL,
    length    INTEGER NOT NULL
) STRICT;

-- What a check said of a commit that tasks start from.
CREATE TABLE base_checks (
    start   TEXT NOT NULL,
    prefix  TEXT NOT NULL,
    command TEXT NOT NULL,
    passed  INTEGER NOT NULL,
    PRIMARY KEY (start, prefix, command)
) STRICT;

-- One row for each turn that has ended. It outlives the session.
CREATE TABLE spending (
    session TEXT NOT NULL,
    turn    INTEGER NOT NULL,
    -- The local date.
    day     TEXT NOT NULL,
    agent   TEXT NOT NULL,
    task    TEXT,
    turns   INTEGER NOT NULL,
    tokens  INTEGER NOT NULL,
    cost    REAL NOT NULL,
    PRIMARY KEY (session, turn)
) STRICT;
CREATE INDEX spending_by_day ON spending (day) WHERE task IS NOT NULL;
CREATE INDEX spending_by_task ON spending (task) WHERE task IS NOT NULL;

-- The sums of `spending`, so that a report does not read every turn.
CREATE TABLE daily_spending (
    day    TEXT NOT NULL,
    agent  TEXT NOT NULL,
    turns  REAL NOT NULL,
    tokens REAL NOT NULL,
    cost   REAL NOT NULL,
    PRIMARY KEY (day, agent)
) STRICT, WITHOUT ROWID;
CREATE TRIGGER spending_added AFTER INSERT ON spending BEGIN
    INSERT INTO daily_spending VALUES (new.day, new.agent, new.turns, new.tokens, new.cost)
    ON CONFLICT DO UPDATE
    SET turns = turns + new.turns, tokens = tokens + new.tokens, cost = cost + new.cost;
END;

CREATE TABLE schedules (
    position INTEGER PRIMARY KEY,
    id       TEXT NOT NULL UNIQUE,
    schedule TEXT NOT NULL
) STRICT;
