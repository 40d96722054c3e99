-- Whether the daemon has an effect to execute for the task, or a pull request to publish.
ALTER TABLE tasks ADD COLUMN has_pending_effect INTEGER NOT NULL DEFAULT 0;
CREATE INDEX tasks_with_pending_effect ON tasks (id) WHERE has_pending_effect;

-- Conclusive results of checks on base commits. The results of format 1 are dropped: they count a
-- check that could not run as a failure.
DROP TABLE base_checks;
CREATE TABLE base_results (
    -- A digest of the command and of all else that its result depends on.
    spec_digest TEXT NOT NULL,
    commit_id   TEXT NOT NULL,
    -- NULL for a failure in a preflight, which shows only that the check can run.
    passed      INTEGER,
    PRIMARY KEY (spec_digest, commit_id)
) STRICT, WITHOUT ROWID;

-- A run that is claimed, or that is being cleaned up, gets a state machine. It starts in the first
-- stage, all of whose steps can be repeated, and keeps the idempotency key of its prompt.
UPDATE tasks SET
    has_pending_effect = true,
    entry = json_set(
        entry,
        '$.is_preflight_waived', json('true'),
        '$.run_state', json_object(
            'run', entry ->> '$.task.runs[#-1].id',
            'executor', CASE
                WHEN holder = 'daemon' AND entry ->> '$.task.assignee.workflow' NOT NULL THEN 'workflow'
                WHEN holder = 'daemon' THEN 'agent'
                WHEN holder GLOB 's_*' THEN 'coordinator'
                ELSE 'script'
            END,
            'key', coalesce(entry ->> '$.attendance', 'k_' || lower(hex(randomblob(8)))),
            'epoch', 0,
            'attempt', 1,
            'attempt_limits', json_object(
                'configured', entry ->> '$.reserved',
                'granted', entry ->> '$.reserved'
            ),
            'stage', json(iif(status = 'in_progress', '"preparing"', '{"cleaning_up":null}'))
        )
    )
WHERE holder NOT NULL;

-- A script or a coordinator may submit at any moment, which only the working stage accepts.
UPDATE tasks SET
    has_pending_effect = false,
    entry = json_set(
        entry,
        '$.run_state.stage', json('{"working":null}'),
        '$.task.runs[#-1].stage', 'working'
    )
WHERE holder != 'daemon' AND status = 'in_progress' AND entry ->> '$.due_move' IS NULL
    AND (entry ->> '$.task.base' IS NULL OR entry ->> '$.task.worktree.is_set_up');

-- Format 1 derives a branch's name from the title and the id, once its worktree is gone.
CREATE TEMP TABLE branch_names AS
WITH RECURSIVE slugs (id, rest, slug, word) AS (
    SELECT id, lower(entry ->> '$.task.title') || ' ', '', '' FROM tasks
    WHERE entry ->> '$.task.worktree.branch' IS NULL AND entry ->> '$.task.result.commit' NOT NULL
    UNION ALL
    SELECT id, substr(rest, 2),
           iif(rest GLOB '[a-z0-9]*' OR word = '', slug, slug || word || '-'),
           iif(rest GLOB '[a-z0-9]*', word || substr(rest, 1, 1), '')
    FROM slugs WHERE rest != '' AND (word = '' OR length(slug) + length(word) <= 40)
)
SELECT id, 'midwatch/' || max(slug) || id AS branch FROM slugs GROUP BY id;
CREATE INDEX temp.branch_names_by_id ON branch_names (id);

-- `json_patch` leaves out each field whose value is NULL.
UPDATE tasks SET entry = json_remove(
    json_patch(entry, json_object(
        'branch', coalesce(
            entry ->> '$.task.worktree.branch',
            (SELECT branch FROM branch_names WHERE branch_names.id = tasks.id)
        ),
        'base_commit', entry ->> '$.footing',
        'rebase_target', entry ->> '$.task.onto',
        'pending_rebase', replace(entry ->> '$.due_move', 'alone', 'base_only')
    )),
    '$.attendance', '$.reserved', '$.footing', '$.due_move', '$.task.onto', '$.task.worktree.settled'
);
DROP TABLE branch_names;

UPDATE tasks SET entry = json_remove(
    json_set(entry, '$.task.worktree.stash_commit', entry ->> '$.task.worktree.carried'),
    '$.task.worktree.carried'
)
WHERE has_worktree;

-- Format 1 keeps no refs for a task's commits. The daemon writes them when it finds this flag.
UPDATE tasks SET has_pending_effect = true
WHERE entry ->> '$.task.base' NOT NULL AND (is_unmerged OR status NOT IN ('completed', 'canceled'));
