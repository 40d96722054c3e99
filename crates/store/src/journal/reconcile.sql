-- Makes salvaged and restored rows consistent with one another. The daemon does the rest at its start.
DELETE FROM gc_state;
-- An intent would have a log removed.
DELETE FROM intents;

DELETE FROM task_events WHERE task NOT IN (SELECT position FROM tasks);
INSERT OR IGNORE INTO task_dependencies
    SELECT value, tasks.id FROM tasks, json_each(state, '$.task.after');
DELETE FROM task_dependencies
    WHERE dependency NOT IN (SELECT id FROM tasks) OR dependent NOT IN (SELECT id FROM tasks);
UPDATE tasks SET parent = NULL WHERE parent NOT IN (SELECT id FROM tasks);

DELETE FROM child_tasks
    WHERE task NOT IN (SELECT id FROM tasks) OR parent NOT IN (SELECT id FROM tasks);
DELETE FROM claim_keys WHERE task NOT IN (SELECT id FROM tasks);
DELETE FROM coordinator_decisions WHERE task NOT IN (SELECT id FROM tasks);
UPDATE tool_sessions SET task = NULL WHERE task NOT IN (SELECT id FROM tasks);
UPDATE schedules SET schedule = json_set(schedule, '$.last_task', NULL)
    WHERE schedule ->> 'last_task' NOT NULL AND schedule ->> 'last_task' NOT IN (SELECT id FROM tasks);

DELETE FROM daily_usage;
INSERT INTO daily_usage
    SELECT day, agent, total(turns), total(tokens), total(cost) FROM turn_usage GROUP BY day, agent;

DELETE FROM policy_revisions WHERE snapshot NOT IN (SELECT id FROM policy_snapshots);

-- Each open run's runner adds its items anew.
DELETE FROM workflow_sessions WHERE run NOT IN (SELECT id FROM workflow_runs);
UPDATE workflow_runs SET snapshot = json_set(snapshot, '$.requests', json('[]')) WHERE is_open;
UPDATE inbox SET outcome = 'superseded' WHERE outcome IS NULL AND item ->> 'run' NOT NULL;
