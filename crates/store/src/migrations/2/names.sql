-- Gives the tables, columns, indexes and triggers of format 1 the names that the code uses.
-- `RENAMED_TABLES` in `file.rs` repeats the table names, for salvage.
ALTER TABLE alarms RENAME TO timers;
ALTER TABLE coordinator_losses RENAME TO coordinator_failures;
ALTER TABLE daily_spending RENAME TO daily_usage;
ALTER TABLE drafts RENAME TO intents;
ALTER TABLE loans RENAME TO claim_keys;
ALTER TABLE mail RENAME TO outbox;
ALTER TABLE members RENAME TO tool_sessions;
ALTER TABLE offers RENAME TO run_offers;
ALTER TABLE readings RENAME TO message_reads;
ALTER TABLE spending RENAME TO turn_usage;
ALTER TABLE task_helpers RENAME TO task_executors;
ALTER TABLE upkeep RENAME TO gc_state;
ALTER TABLE wake_marks RENAME TO wake_alert_state;
ALTER TABLE wake_news RENAME TO wake_notifications;
ALTER TABLE wake_tally RENAME TO wake_daily_counts;

ALTER TABLE sessions RENAME COLUMN unsettled TO needs_recovery;
ALTER TABLE sessions RENAME COLUMN presence TO status;
ALTER TABLE sessions RENAME COLUMN usual_turn TO default_turn;
ALTER TABLE timers RENAME COLUMN alarm TO timer;
ALTER TABLE intents RENAME COLUMN draft TO intent;
ALTER TABLE workflow_runs RENAME COLUMN charter TO config;
ALTER TABLE workflow_runs RENAME COLUMN memo TO runner_state;
ALTER TABLE tasks RENAME COLUMN lane TO partition_key;
ALTER TABLE tasks RENAME COLUMN holder TO lease_owner;
ALTER TABLE tasks RENAME COLUMN rests_since TO idle_since;
ALTER TABLE tasks RENAME COLUMN is_swept TO is_history_deleted;
ALTER TABLE tasks RENAME COLUMN entry TO state;
ALTER TABLE failure_streaks RENAME COLUMN likeness TO fingerprint;
ALTER TABLE tool_sessions RENAME COLUMN standing TO status;
ALTER TABLE tool_sessions RENAME COLUMN reminders TO reminder_count;
ALTER TABLE outbox RENAME COLUMN letter TO notification;
ALTER TABLE child_tasks RENAME COLUMN whole TO parent;
ALTER TABLE child_tasks RENAME COLUMN is_lent TO is_claimed_unassigned;
ALTER TABLE coordinator_failures RENAME COLUMN count TO failure_count;
ALTER TABLE coordinator_failures RENAME COLUMN last_at TO last_failure_at;
ALTER TABLE coordinator_failures RENAME COLUMN cause TO last_cause;
ALTER TABLE wake_states RENAME COLUMN nudges TO dirty_version;
ALTER TABLE wake_notifications RENAME COLUMN news TO notification;
ALTER TABLE wake_notifications RENAME COLUMN told_at TO delivered_at;
ALTER TABLE wake_alert_state RENAME COLUMN mark TO fingerprint;
ALTER TABLE health_reports RENAME COLUMN told TO last_reported;
ALTER TABLE gc_state RENAME COLUMN sweeps TO history;
ALTER TABLE task_executors RENAME COLUMN helper TO executor;

-- SQLite cannot rename an index or a trigger.
DROP INDEX sessions_unsettled;
CREATE INDEX sessions_needing_recovery ON sessions (id) WHERE needs_recovery;
DROP INDEX alarms_by_due;
CREATE INDEX timers_by_due ON timers (due);
DROP INDEX tasks_by_lane;
CREATE INDEX tasks_by_partition_key ON tasks (partition_key, rank) WHERE partition_key IS NOT NULL;
DROP INDEX tasks_by_holder;
CREATE INDEX tasks_by_lease_owner ON tasks (lease_owner) WHERE lease_owner IS NOT NULL;
DROP INDEX tasks_at_rest;
CREATE INDEX tasks_by_idle_since ON tasks (idle_since) WHERE idle_since IS NOT NULL;
DROP INDEX spending_by_day;
CREATE INDEX turn_usage_by_day ON turn_usage (day) WHERE task IS NOT NULL;
DROP INDEX spending_by_task;
CREATE INDEX turn_usage_by_task ON turn_usage (task) WHERE task IS NOT NULL;
DROP INDEX members_by_task;
CREATE INDEX tool_sessions_by_task ON tool_sessions (task) WHERE task IS NOT NULL;
DROP INDEX members_by_parent;
CREATE INDEX tool_sessions_by_parent ON tool_sessions (parent) WHERE parent IS NOT NULL;
DROP INDEX members_active;
CREATE INDEX tool_sessions_active ON tool_sessions (workspace) WHERE status = 'active';
DROP INDEX members_ending;
CREATE INDEX tool_sessions_ending ON tool_sessions (key) WHERE status = 'ending';
DROP INDEX one_coordinator;
CREATE UNIQUE INDEX tool_sessions_unique_coordinator ON tool_sessions (workspace)
    WHERE role = 'coordinator' AND status != 'ended';
DROP INDEX mail_by_session;
CREATE INDEX outbox_by_session ON outbox (session);
DROP INDEX child_tasks_by_whole;
CREATE INDEX child_tasks_by_parent ON child_tasks (parent) WHERE parent IS NOT NULL;
DROP INDEX readings_by_key;
CREATE INDEX message_reads_by_key ON message_reads (key);
DROP INDEX wake_tally_by_agent;
CREATE INDEX wake_daily_counts_by_agent ON wake_daily_counts (agent, at);
DROP INDEX wake_news_untold;
CREATE INDEX wake_notifications_undelivered ON wake_notifications (session)
    WHERE delivered_at IS NULL;
DROP INDEX wake_news_told;
CREATE INDEX wake_notifications_delivered ON wake_notifications (delivered_at)
    WHERE delivered_at IS NOT NULL;
DROP TRIGGER spending_added;
CREATE TRIGGER add_to_daily_usage AFTER INSERT ON turn_usage BEGIN
    INSERT INTO daily_usage VALUES (new.day, new.agent, new.turns, new.tokens, new.cost)
    ON CONFLICT DO UPDATE
    SET turns = turns + new.turns, tokens = tokens + new.tokens, cost = cost + new.cost;
END;
