PRAGMA foreign_keys=OFF;
BEGIN TRANSACTION;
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
INSERT INTO sessions VALUES(1,'s_b5692jv6xw','failed','scripted','k_4q4kwpdap69te603',0,1799083133990,12,'stopped',1);
INSERT INTO sessions VALUES(2,'s_wy14gw6pww',NULL,'scripted','k_vjesypv2mc0m7kj1',0,1799083134057,16,'parked',1);
INSERT INTO sessions VALUES(3,'s_p3v3w3y3jg','chat','scripted','k_dm3hrp0nnwe0q4gr',0,1799083134217,19,'parked',2);
INSERT INTO sessions VALUES(4,'s_xqmfpk2n7s','watch','watch','k_n24x9zjaq8vw2w8c',0,1799083134324,15,'parked',2);
CREATE TABLE turns (
    session  TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    number   INTEGER NOT NULL,
    snapshot TEXT NOT NULL,
    PRIMARY KEY (session, number)
) STRICT;
INSERT INTO turns VALUES('s_b5692jv6xw',1,'{"id":"s_b5692jv6xw","kind":"session","status":"failed","phase":"failed","pending_permission":false,"name":"failed","agent":"scripted","folder":"/tmp/midwatch-format/work","permissions":"approve-all","presence":"live","parent":null,"role":null,"spent":{"tokens":null,"cost":null},"requests":[],"hold":null,"behind":null,"turn":1,"title":"Hello","verify":"false","attempt":1,"first_seq":2,"queued_at":"2027-01-04T17:18:53.965Z","started_at":"2027-01-04T17:18:53.974Z","ended_at":"2027-01-04T17:18:53.99Z","result":{"outcome":"failed","error":{"code":"check_failed","message":"after 1 attempt, `false` exited with code 1"},"proof":"failed","changes":{"count":0,"files":[]},"usage":{"tokens":null,"cost":null},"denied":[]},"seq":9}');
INSERT INTO turns VALUES('s_wy14gw6pww',1,'{"id":"s_wy14gw6pww","kind":"session","status":"done","phase":"done","pending_permission":false,"name":null,"agent":"scripted","folder":"/tmp/midwatch-format/home/worktrees/t_16e9ddvrse","permissions":"approve-all","presence":"live","parent":null,"role":null,"spent":{"tokens":{"input":0,"output":10,"total":10},"cost":{"amount":0.5,"currency":"USD"}},"requests":[],"hold":null,"behind":null,"turn":1,"title":"Greet…","verify":"test -s greeting","attempt":1,"first_seq":2,"queued_at":"2027-01-04T17:18:54.033Z","started_at":"2027-01-04T17:18:54.04Z","ended_at":"2027-01-04T17:18:54.057Z","result":{"outcome":"done","error":null,"proof":"passed","changes":{"count":1,"files":["greeting"]},"usage":{"tokens":{"input":0,"output":10,"total":10},"cost":{"amount":0.5,"currency":"USD"}},"denied":[]},"seq":15}');
INSERT INTO turns VALUES('s_p3v3w3y3jg',1,'{"id":"s_p3v3w3y3jg","kind":"session","status":"done","phase":"done","pending_permission":false,"name":"chat","agent":"scripted","folder":"/tmp/midwatch-format/work","permissions":"approve-all","presence":"live","parent":null,"role":"lead","spent":{"tokens":null,"cost":null},"requests":[],"hold":null,"behind":null,"turn":1,"title":"Hello","verify":"true","attempt":1,"first_seq":2,"queued_at":"2027-01-04T17:18:54.15Z","started_at":"2027-01-04T17:18:54.159Z","ended_at":"2027-01-04T17:18:54.176Z","result":{"outcome":"done","error":null,"proof":"passed","changes":{"count":0,"files":[]},"usage":{"tokens":null,"cost":null},"denied":[]},"seq":9}');
INSERT INTO turns VALUES('s_p3v3w3y3jg',2,'{"id":"s_p3v3w3y3jg","kind":"session","status":"done","phase":"done","pending_permission":false,"name":"chat","agent":"scripted","folder":"/tmp/midwatch-format/work","permissions":"approve-all","presence":"live","parent":null,"role":"lead","spent":{"tokens":null,"cost":null},"requests":[],"hold":null,"behind":null,"turn":2,"title":"Again","verify":"true","attempt":1,"first_seq":11,"queued_at":"2027-01-04T17:18:54.191Z","started_at":"2027-01-04T17:18:54.199Z","ended_at":"2027-01-04T17:18:54.217Z","result":{"outcome":"done","error":null,"proof":"passed","changes":{"count":0,"files":[]},"usage":{"tokens":null,"cost":null},"denied":[]},"seq":18}');
INSERT INTO turns VALUES('s_xqmfpk2n7s',1,'{"id":"s_xqmfpk2n7s","kind":"session","status":"done","phase":"done","pending_permission":false,"name":"watch","agent":"watch","folder":"/tmp/midwatch-format/work","permissions":"approve-edits","presence":"live","parent":null,"role":null,"spent":{"tokens":null,"cost":null},"requests":[],"hold":null,"behind":null,"turn":1,"title":"Hello","verify":null,"attempt":1,"first_seq":2,"queued_at":"2027-01-04T17:18:54.275Z","started_at":"2027-01-04T17:18:54.284Z","ended_at":"2027-01-04T17:18:54.293Z","result":{"outcome":"done","error":null,"proof":"unchecked","changes":{"count":0,"files":[]},"usage":{"tokens":null,"cost":null},"denied":[]},"seq":7}');
INSERT INTO turns VALUES('s_xqmfpk2n7s',2,'{"id":"s_xqmfpk2n7s","kind":"session","status":"done","phase":"done","pending_permission":false,"name":"watch","agent":"watch","folder":"/tmp/midwatch-format/work","permissions":"approve-edits","presence":"live","parent":null,"role":null,"spent":{"tokens":null,"cost":null},"requests":[],"hold":null,"behind":null,"turn":2,"title":"Heartbeat at 2027-01-04 17:18 UTC: someone asked for a wake.…","origin":{"kind":"agent_heartbeat_wake","source":"manual","wake_event_id":"hw_wkesxx8sf4yp","snapshot_id":"hs_wsg832zvy569jzv3","digest":"sha256:b07b8ea163f7b9ecb9e27f08f9d23e0540c10fbaac0c0ae195dd4ba471af8ed1","config_digest":"sha256:ecbc8d8bfd97461fd3c3e8db3433021d2a1131df4dfaabdc6430c0e503e1397a"},"verify":null,"attempt":1,"first_seq":9,"queued_at":"2027-01-04T17:18:54.306Z","started_at":"2027-01-04T17:18:54.313Z","ended_at":"2027-01-04T17:18:54.324Z","result":{"outcome":"done","error":null,"proof":"unchecked","changes":{"count":0,"files":[]},"usage":{"tokens":null,"cost":null},"denied":[]},"seq":14}');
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
INSERT INTO inbox VALUES(1,'i_ha9s780yek','{"id":"i_ha9s780yek","kind":"task","task":"t_de7gbn5cky","need":"approval","summary":"t_de7gbn5cky (Hello): it needs approval","session":null,"added_at":"2027-01-04T17:18:54.120561666Z"}','task t_de7gbn5cky',NULL,253402207200999,NULL);
INSERT INTO inbox VALUES(2,'i_rkr8pysm57','{"id":"i_rkr8pysm57","kind":"notice","summary":"watch: The disk is nearly full.","session":"s_xqmfpk2n7s","added_at":"2027-01-04T17:18:54.324Z"}','heartbeat hw_wkesxx8sf4yp','s_xqmfpk2n7s',253402207200999,NULL);
INSERT INTO inbox VALUES(3,'i_nxv6170ayn','{"id":"i_nxv6170ayn","kind":"question","run":"run_1799083134_79323a4b75","step":2,"options":["yes","no"],"summary":"half asks: Go on?","session":null,"added_at":"2027-01-04T17:18:54.438493674Z"}','request i_nxv6170ayn',NULL,253402207200999,NULL);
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
INSERT INTO alarms VALUES('"retention"',1799169533960,0,1799083133960);
INSERT INTO alarms VALUES('"tasks_due"',1799169534133,0,1799083134132);
INSERT INTO alarms VALUES('{"schedule":"c_c3a755c5hd"}',1830297600001,0,1799083134142);
INSERT INTO alarms VALUES('"wakes"',1799084934306,5,1799083134338);
CREATE TABLE drafts (
    draft TEXT PRIMARY KEY
) STRICT, WITHOUT ROWID;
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
INSERT INTO workflow_runs VALUES(1,'run_1799083134_79323a4b75','half','k_1pky0yhsvvaz0d9h','{"place":{"site":{"source":"/tmp/midwatch-format/flow","runs":"/tmp/midwatch-format/unattended"},"id":"run_1799083134_79323a4b75"},"session":{"agent":"scripted","name":null,"model":null,"script":"/tmp/midwatch-format/script.toml","backend":null,"sandbox":false,"permissions":"approve-all","allow":[],"tools":false,"wakeable":false},"rules":{"verify":null,"no_verify":false,"protect":[],"attempts":null,"timeout":null,"unattended":false,"checks_alone":false,"retry_until":null},"program_timeout":null,"task":null}','{"is_at_rest":true,"fault":null,"failed":{},"rounds":{},"budget_from":0}','{"id":"run_1799083134_79323a4b75","kind":"workflow","status":"waiting","phase":null,"pending_permission":true,"name":"half","workflow":"flow","source":"/tmp/midwatch-format/flow","runs":"/tmp/midwatch-format/unattended","folder":"/","started_at":"2027-01-04T17:18:54.3889222Z","ended_at":null,"steps":1,"open":[{"sequence":2,"id":"go","kind":"ask_user","title":"Go on?","due":null,"session":null}],"fault":null,"requests":[{"id":"i_nxv6170ayn","kind":"question","run":"run_1799083134_79323a4b75","step":2,"options":["yes","no"],"summary":"half asks: Go on?","session":null,"added_at":"2027-01-04T17:18:54.438493674Z"}],"ending":null,"is_proven":false,"seq":5,"revision":1}',1);
CREATE TABLE workflow_sessions (
    run          TEXT NOT NULL REFERENCES workflow_runs (id) ON DELETE CASCADE,
    conversation TEXT NOT NULL,
    key          TEXT NOT NULL,
    PRIMARY KEY (run, conversation)
) STRICT, WITHOUT ROWID;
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
INSERT INTO tasks VALUES(1,'t_16e9ddvrse','/tmp/midwatch-format/work','k_f673g9kevnhbppv8','unmerged',NULL,2,'completed',NULL,NULL,NULL,1,1,1799083134104,0,'{"task":{"id":"t_16e9ddvrse","status":"completed","reason":null,"title":"Greet","description":"","name":"unmerged","key":"k_f673g9kevnhbppv8","workspace":"/tmp/midwatch-format/work","base":{"commit":"a4fedb7df09caf5d3c65d519f31067fb87ed9ff9","branch":"main","prefix":""},"assignee":{"agents":["scripted"]},"priority":"medium","parent":null,"after":[],"max_attempts":3,"options":{"agent":null,"name":null,"model":null,"script":"/tmp/midwatch-format/script.toml","backend":"local","sandbox":false,"permissions":"approve-all","allow":[],"tools":false,"wakeable":false},"rules":{"verify":"test -s greeting","no_verify":false,"protect":[],"attempts":null,"timeout":null,"unattended":true,"checks_alone":false,"retry_until":null},"allow_empty":false,"pr":false,"issue":null,"stop_at":null,"metadata":{},"gates":[],"waiting_for":[],"failures":0,"instructions":[],"runs":[{"id":"t_16e9ddvrse.1","status":"completed","claimant":{"agent":"scripted"},"lease_until":null,"not_before":null,"session":"s_wy14gw6pww","workflow":null,"asks":[],"hold":null,"error":null,"output":null,"claimed_at":"2027-01-04T17:18:54.018397351Z","ended_at":"2027-01-04T17:18:54.104552316Z"}],"session":"s_wy14gw6pww","worktree":{"path":"/tmp/midwatch-format/home/worktrees/t_16e9ddvrse","branch":"midwatch/greet-t_16e9ddvrse","start":"a4fedb7df09caf5d3c65d519f31067fb87ed9ff9","is_set_up":true,"settled":"9fbac661424a5e1e7fb9c1a6a516b58fc701f2f0","carried":null,"conflicts":[]},"result":{"summary":"Greeted.","proof":"fixed","commit":"21bc3907fc018c72410fb8b4c3e612847ffec9e3","start":"a4fedb7df09caf5d3c65d519f31067fb87ed9ff9","changes":{"count":1,"files":["greeting"]},"edited_tests":[],"denied":[]},"stale":false,"onto":null,"accepted":false,"pull_request":null,"merged_into":null,"spent":{"turns":1,"tokens":10,"cost":0.5},"allowances":1,"added_at":"2027-01-04T17:18:54.015053491Z","seq":9},"claims":{"lease":null,"expired":[]},"attendance":null,"reserved":3,"has_worked":true,"briefed":0,"keys":[]}');
INSERT INTO tasks VALUES(2,'t_de7gbn5cky','/tmp/midwatch-format/work','k_zsd6eha5fy7dsjhb','waiting',NULL,2,'blocked',NULL,NULL,NULL,0,0,NULL,0,'{"task":{"id":"t_de7gbn5cky","status":"blocked","reason":null,"title":"Hello","description":"","name":"waiting","key":"k_zsd6eha5fy7dsjhb","workspace":"/tmp/midwatch-format/work","base":{"commit":"a4fedb7df09caf5d3c65d519f31067fb87ed9ff9","branch":"main","prefix":""},"assignee":{"agents":["scripted"]},"priority":"medium","parent":null,"after":["t_16e9ddvrse"],"max_attempts":3,"options":{"agent":null,"name":null,"model":null,"script":"/tmp/midwatch-format/script.toml","backend":"local","sandbox":false,"permissions":"approve-all","allow":[],"tools":false,"wakeable":false},"rules":{"verify":null,"no_verify":true,"protect":[],"attempts":null,"timeout":null,"unattended":true,"checks_alone":false,"retry_until":null},"allow_empty":true,"pr":false,"issue":null,"stop_at":null,"metadata":{},"gates":["approval"],"waiting_for":[],"failures":0,"instructions":[],"runs":[],"session":null,"worktree":null,"result":null,"stale":false,"onto":null,"accepted":false,"pull_request":null,"merged_into":null,"spent":{"turns":0,"tokens":0,"cost":0.0},"allowances":1,"added_at":"2027-01-04T17:18:54.12008158Z","seq":1},"claims":{"lease":null,"expired":[]},"attendance":null,"reserved":0,"has_worked":false,"briefed":0,"keys":[]}');
INSERT INTO tasks VALUES(3,'t_6tmpp95c0t','','k_0stmf0nhm67h9agn','leased',NULL,2,'in_progress',NULL,'d6f3347ab5a264942fbd285424d47d5418d5f454',1799169534133,0,0,NULL,0,'{"task":{"id":"t_6tmpp95c0t","status":"in_progress","reason":null,"title":"Sort the post","description":"","name":"leased","key":"k_0stmf0nhm67h9agn","workspace":null,"base":null,"assignee":"unassigned","priority":"medium","parent":null,"after":[],"max_attempts":3,"options":{"agent":null,"name":null,"model":null,"script":null,"backend":null,"sandbox":false,"permissions":null,"allow":[],"tools":false,"wakeable":false},"rules":{"verify":null,"no_verify":true,"protect":[],"attempts":null,"timeout":null,"unattended":true,"checks_alone":false,"retry_until":null},"allow_empty":false,"pr":false,"issue":null,"stop_at":null,"metadata":{},"gates":[],"waiting_for":[],"failures":0,"instructions":[],"runs":[{"id":"t_6tmpp95c0t.1","status":"claimed","claimant":"token","lease_until":"2027-01-05T17:18:54.132419982Z","not_before":null,"session":null,"workflow":null,"asks":[],"hold":null,"error":null,"output":null,"claimed_at":"2027-01-04T17:18:54.132419982Z","ended_at":null}],"session":null,"worktree":null,"result":null,"stale":false,"onto":null,"accepted":false,"pull_request":null,"merged_into":null,"spent":{"turns":0,"tokens":0,"cost":0.0},"allowances":1,"added_at":"2027-01-04T17:18:54.126981727Z","seq":3},"claims":{"lease":{"digest":"d6f3347ab5a264942fbd285424d47d5418d5f454","length":"24h"},"expired":[]},"attendance":null,"reserved":0,"has_worked":true,"briefed":0,"keys":[]}');
CREATE TABLE task_dependencies (
    dependency TEXT NOT NULL,
    dependent  TEXT NOT NULL,
    PRIMARY KEY (dependency, dependent)
) STRICT, WITHOUT ROWID;
INSERT INTO task_dependencies VALUES('t_16e9ddvrse','t_de7gbn5cky');
CREATE TABLE task_events (
    -- The task's position.
    task   INTEGER NOT NULL,
    seq    INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (task, seq)
) STRICT, WITHOUT ROWID;
INSERT INTO task_events VALUES(1,1,'{"seq":1,"at":"2027-01-04T17:18:54.015053491Z","type":"task.added"}');
INSERT INTO task_events VALUES(1,2,'{"seq":2,"at":"2027-01-04T17:18:54.015053491Z","type":"run.queued","run":"t_16e9ddvrse.1"}');
INSERT INTO task_events VALUES(1,3,'{"seq":3,"at":"2027-01-04T17:18:54.018397351Z","type":"run.claimed","run":"t_16e9ddvrse.1","by":{"agent":"scripted"}}');
INSERT INTO task_events VALUES(1,4,'{"seq":4,"at":"2027-01-04T17:18:54.021874099Z","type":"run.starting","run":"t_16e9ddvrse.1"}');
INSERT INTO task_events VALUES(1,5,'{"seq":5,"at":"2027-01-04T17:18:54.030344649Z","type":"task.worktree","start":"a4fedb7df09caf5d3c65d519f31067fb87ed9ff9"}');
INSERT INTO task_events VALUES(1,6,'{"seq":6,"at":"2027-01-04T17:18:54.041184786Z","type":"run.running","run":"t_16e9ddvrse.1","session":"s_wy14gw6pww"}');
INSERT INTO task_events VALUES(1,7,'{"seq":7,"at":"2027-01-04T17:18:54.104088274Z","type":"task.spent","turns":1,"tokens":10,"cost":0.5}');
INSERT INTO task_events VALUES(1,8,'{"seq":8,"at":"2027-01-04T17:18:54.104552316Z","type":"run.completed","run":"t_16e9ddvrse.1","commit":"21bc3907fc018c72410fb8b4c3e612847ffec9e3","check":"test -s greeting"}');
INSERT INTO task_events VALUES(1,9,'{"seq":9,"at":"2027-01-04T17:18:54.104552316Z","type":"task.completed"}');
INSERT INTO task_events VALUES(2,1,'{"seq":1,"at":"2027-01-04T17:18:54.12008158Z","type":"task.added"}');
INSERT INTO task_events VALUES(3,1,'{"seq":1,"at":"2027-01-04T17:18:54.126981727Z","type":"task.added"}');
INSERT INTO task_events VALUES(3,2,'{"seq":2,"at":"2027-01-04T17:18:54.126981727Z","type":"run.queued","run":"t_6tmpp95c0t.1"}');
INSERT INTO task_events VALUES(3,3,'{"seq":3,"at":"2027-01-04T17:18:54.132419982Z","type":"run.claimed","run":"t_6tmpp95c0t.1","by":"token"}');
CREATE TABLE failure_streaks (
    workspace TEXT PRIMARY KEY,
    likeness  TEXT NOT NULL,
    length    INTEGER NOT NULL
) STRICT;
INSERT INTO failure_streaks VALUES('/tmp/midwatch-format/work',replace('\n','\n',char(10)),1);
CREATE TABLE base_checks (
    start   TEXT NOT NULL,
    prefix  TEXT NOT NULL,
    command TEXT NOT NULL,
    passed  INTEGER NOT NULL,
    PRIMARY KEY (start, prefix, command)
) STRICT;
INSERT INTO base_checks VALUES('a4fedb7df09caf5d3c65d519f31067fb87ed9ff9','','None false test -s greeting',0);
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
INSERT INTO spending VALUES('s_b5692jv6xw',1,'2027-01-04','scripted',NULL,1,0,0.0);
INSERT INTO spending VALUES('s_wy14gw6pww',1,'2027-01-04','scripted','t_16e9ddvrse',1,10,0.5);
INSERT INTO spending VALUES('s_p3v3w3y3jg',1,'2027-01-04','scripted',NULL,1,0,0.0);
INSERT INTO spending VALUES('s_p3v3w3y3jg',2,'2027-01-04','scripted',NULL,1,0,0.0);
INSERT INTO spending VALUES('s_xqmfpk2n7s',1,'2027-01-04','watch',NULL,1,0,0.0);
INSERT INTO spending VALUES('s_xqmfpk2n7s',2,'2027-01-04','watch',NULL,1,0,0.0);
CREATE TABLE daily_spending (
    day    TEXT NOT NULL,
    agent  TEXT NOT NULL,
    turns  REAL NOT NULL,
    tokens REAL NOT NULL,
    cost   REAL NOT NULL,
    PRIMARY KEY (day, agent)
) STRICT, WITHOUT ROWID;
INSERT INTO daily_spending VALUES('2027-01-04','scripted',4.0,10.0,0.5);
INSERT INTO daily_spending VALUES('2027-01-04','watch',2.0,0.0,0.0);
CREATE TABLE schedules (
    position INTEGER PRIMARY KEY,
    id       TEXT NOT NULL UNIQUE,
    schedule TEXT NOT NULL
) STRICT;
INSERT INTO schedules VALUES(1,'c_c3a755c5hd','{"id":"c_c3a755c5hd","cron":"@yearly","zone":"UTC","condition":null,"stop_at":null,"task":{"title":"Renew the domain","description":"","folder":"/tmp/midwatch-format/work","key":null,"agent":null,"name":null,"model":null,"script":null,"backend":null,"sandbox":false,"permissions":null,"allow":[],"tools":false,"wakeable":false,"verify":null,"no_verify":false,"protect":[],"attempts":null,"timeout":null,"unattended":false,"checks_alone":false,"retry_until":null,"workflow":null,"unassigned":true,"priority":"medium","parent":null,"after":[],"max_attempts":null,"draft":true,"needs_approval":false,"base":null,"allow_empty":false,"pr":false,"issue":null,"stop_at":null,"metadata":{}},"next_at":"2028-01-01T00:00:00Z","last_task":null,"history":[]}');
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
INSERT INTO members VALUES(1,'k_dm3hrp0nnwe0q4gr','s_p3v3w3y3jg','/tmp/midwatch-format/work','{"role":"lead","parent":null,"expires_at":null,"tools":["session_describe","channel_list","channel_receive","channel_send","task_create","task_show","run_claim_next","spawn"],"budget":{"depth":1,"children":5,"ttl":"2h","sessions":6}}',NULL,0,'active',NULL,0);
CREATE TABLE mail (
    position INTEGER PRIMARY KEY,
    session  TEXT NOT NULL,
    letter   TEXT NOT NULL,
    -- The key of the prompt that it is on its way in.
    batch    TEXT
) STRICT;
CREATE TABLE offers (
    run     TEXT NOT NULL,
    session TEXT NOT NULL,
    PRIMARY KEY (run, session)
) STRICT, WITHOUT ROWID;
CREATE TABLE loans (
    key  TEXT PRIMARY KEY,
    task TEXT NOT NULL
) STRICT, WITHOUT ROWID;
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
CREATE TABLE channels (
    id     TEXT PRIMARY KEY,
    -- How many messages it has.
    length INTEGER NOT NULL DEFAULT 0
) STRICT, WITHOUT ROWID;
INSERT INTO channels VALUES('#t_16e9ddvrse.1',0);
CREATE TABLE messages (
    position  INTEGER PRIMARY KEY,
    -- The key of the request that sent it.
    key       TEXT NOT NULL UNIQUE,
    channel   TEXT NOT NULL,
    sender    TEXT,
    recipient TEXT,
    message   TEXT NOT NULL
) STRICT;
CREATE TABLE readings (
    session  TEXT NOT NULL,
    channel  TEXT NOT NULL,
    position INTEGER NOT NULL,
    key      TEXT NOT NULL,
    PRIMARY KEY (session, channel, position)
) STRICT, WITHOUT ROWID;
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
CREATE TABLE coordinator_losses (
    workspace TEXT PRIMARY KEY,
    count     INTEGER NOT NULL,
    last_at   TEXT NOT NULL,
    cause     TEXT NOT NULL
) STRICT;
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
INSERT INTO wake_states VALUES(1,'s_b5692jv6xw','scripted','/tmp/midwatch-format/work','home','scripted',0,'{"session_id":"s_b5692jv6xw","agent":"scripted","workspace":"/tmp/midwatch-format/work","opened_at":"2027-01-04T17:18:53.966445485Z","last_decision_at":null,"last_result":null,"last_reason":null,"last_detail":null,"last_wake_at":null,"next_allowed_at":null,"coalesced_count":0,"postponed":null,"wake_if_digest":null}',NULL,0);
INSERT INTO wake_states VALUES(2,'s_p3v3w3y3jg','scripted','/tmp/midwatch-format/work','home','scripted',1,'{"session_id":"s_p3v3w3y3jg","agent":"scripted","workspace":"/tmp/midwatch-format/work","opened_at":"2027-01-04T17:18:54.151074149Z","last_decision_at":null,"last_result":null,"last_reason":null,"last_detail":null,"last_wake_at":null,"next_allowed_at":null,"coalesced_count":0,"postponed":null,"wake_if_digest":null}',NULL,0);
INSERT INTO wake_states VALUES(3,'s_xqmfpk2n7s','watch','/tmp/midwatch-format/work','home','scripted',1,'{"session_id":"s_xqmfpk2n7s","agent":"watch","workspace":"/tmp/midwatch-format/work","opened_at":"2027-01-04T17:18:54.276161952Z","last_decision_at":"2027-01-04T17:18:54.304070289Z","last_result":"sent","last_reason":"wake_sent","last_detail":null,"last_wake_at":"2027-01-04T17:18:54.304070289Z","next_allowed_at":"2027-01-04T17:18:54.304070289Z","coalesced_count":0,"postponed":null,"wake_if_digest":null}',1799084934305,4);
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
INSERT INTO wake_events VALUES(1,'hw_wkesxx8sf4yp','k_jdbgb4hsrcarcsb1',1799083134304,'watch','s_xqmfpk2n7s','hs_wsg832zvy569jzv3',0,'notice','{"event_id":"hw_wkesxx8sf4yp","at":"2027-01-04T17:18:54.304070289Z","source":"manual","result":"sent","reason":"wake_sent","detail":null,"agent":"watch","workspace":"/tmp/midwatch-format/work","session_id":"s_xqmfpk2n7s","snapshot_id":"hs_wsg832zvy569jzv3","digest":"sha256:b07b8ea163f7b9ecb9e27f08f9d23e0540c10fbaac0c0ae195dd4ba471af8ed1","config_digest":"sha256:ecbc8d8bfd97461fd3c3e8db3433021d2a1131df4dfaabdc6430c0e503e1397a","prompt_id":"k_jdbgb4hsrcarcsb1","turn":2,"reply":null,"wake_if_digest":null}');
CREATE TABLE wake_tally (
    agent TEXT NOT NULL,
    at    INTEGER NOT NULL
) STRICT;
INSERT INTO wake_tally VALUES('watch',1799083134305);
CREATE TABLE wake_news (
    position INTEGER PRIMARY KEY,
    key      TEXT NOT NULL UNIQUE,
    session  TEXT NOT NULL,
    news     TEXT NOT NULL,
    -- The wake that last set out with it.
    wake     TEXT,
    told_at  INTEGER
) STRICT;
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
INSERT INTO policy_snapshots VALUES(1,'hs_51sqdvxfaapbr8ht','watch','sha256:2bbc4de73ec773b0092a3f29bc1c20bace18a7f66ce697329ec78ad5614febaf','{"snapshot_id":"hs_51sqdvxfaapbr8ht","created_at":"2027-01-04T17:18:54.230711028Z","agent":"watch","enabled":true,"present":true,"valid":true,"active":true,"empty":false,"source_path":"/tmp/midwatch-format/home/agents/watch/HEARTBEAT.md","resource":null,"digest":"sha256:2bbc4de73ec773b0092a3f29bc1c20bace18a7f66ce697329ec78ad5614febaf","config_digest":"sha256:ecbc8d8bfd97461fd3c3e8db3433021d2a1131df4dfaabdc6430c0e503e1397a","config":{"enabled":true,"max_body_bytes":32768,"context_projection_bytes":16384,"min_interval":"5m","default_interval":"30m","wake_cooldown":"0s","max_wakes_per_cycle":25,"max_wakes_per_day":96,"active_session_only":true,"allow_active_hours_preferences":true,"wake_event_retention":"168h","wake_if_timeout":"30s","session_health_stale_after":"2m","session_health_hook_min_interval":"1m"},"summary":null,"guidance":"Look around.","include":[],"preferences":{"min_interval":"30m","active_hours":[],"quiet_windows":[]},"projection":{"text":"Look around.","truncated":false},"diagnostics":[]}');
INSERT INTO policy_snapshots VALUES(2,'hs_wsg832zvy569jzv3','watch','sha256:b07b8ea163f7b9ecb9e27f08f9d23e0540c10fbaac0c0ae195dd4ba471af8ed1','{"snapshot_id":"hs_wsg832zvy569jzv3","created_at":"2027-01-04T17:18:54.265001168Z","agent":"watch","enabled":true,"present":true,"valid":true,"active":true,"empty":false,"source_path":"/tmp/midwatch-format/home/agents/watch/HEARTBEAT.md","resource":null,"digest":"sha256:b07b8ea163f7b9ecb9e27f08f9d23e0540c10fbaac0c0ae195dd4ba471af8ed1","config_digest":"sha256:ecbc8d8bfd97461fd3c3e8db3433021d2a1131df4dfaabdc6430c0e503e1397a","config":{"enabled":true,"max_body_bytes":32768,"context_projection_bytes":16384,"min_interval":"5m","default_interval":"30m","wake_cooldown":"0s","max_wakes_per_cycle":25,"max_wakes_per_day":96,"active_session_only":true,"allow_active_hours_preferences":true,"wake_event_retention":"168h","wake_if_timeout":"30s","session_health_stale_after":"2m","session_health_hook_min_interval":"1m"},"summary":null,"guidance":"Look at the disk.","include":[],"preferences":{"min_interval":"30m","active_hours":[],"quiet_windows":[]},"projection":{"text":"Look at the disk.","truncated":false},"diagnostics":[]}');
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
INSERT INTO policy_revisions VALUES(1,'hr_aq2xbw4nsp','k_7t8078vqtrk2d8va','/tmp/midwatch-format/home/agents/watch/HEARTBEAT.md','sha256:2bbc4de73ec773b0092a3f29bc1c20bace18a7f66ce697329ec78ad5614febaf','hs_51sqdvxfaapbr8ht','{"id":"hr_aq2xbw4nsp","operation":"write","at":"2027-01-04T17:18:54.230711028Z","agent":"watch","source_path":"/tmp/midwatch-format/home/agents/watch/HEARTBEAT.md","snapshot_id":"hs_51sqdvxfaapbr8ht","previous_digest":null,"digest":"sha256:2bbc4de73ec773b0092a3f29bc1c20bace18a7f66ce697329ec78ad5614febaf","config_digest":"sha256:ecbc8d8bfd97461fd3c3e8db3433021d2a1131df4dfaabdc6430c0e503e1397a","body":null,"actor":{"id":"operator","kind":"user"}}',X'4c6f6f6b2061726f756e642e0a');
INSERT INTO policy_revisions VALUES(2,'hr_jea7x20505','k_pb1mgb48tg7fvw7n','/tmp/midwatch-format/home/agents/watch/HEARTBEAT.md','sha256:b07b8ea163f7b9ecb9e27f08f9d23e0540c10fbaac0c0ae195dd4ba471af8ed1','hs_wsg832zvy569jzv3','{"id":"hr_jea7x20505","operation":"write","at":"2027-01-04T17:18:54.265001168Z","agent":"watch","source_path":"/tmp/midwatch-format/home/agents/watch/HEARTBEAT.md","snapshot_id":"hs_wsg832zvy569jzv3","previous_digest":"sha256:2bbc4de73ec773b0092a3f29bc1c20bace18a7f66ce697329ec78ad5614febaf","digest":"sha256:b07b8ea163f7b9ecb9e27f08f9d23e0540c10fbaac0c0ae195dd4ba471af8ed1","config_digest":"sha256:ecbc8d8bfd97461fd3c3e8db3433021d2a1131df4dfaabdc6430c0e503e1397a","body":null,"actor":{"id":"operator","kind":"user"}}',X'4c6f6f6b20617420746865206469736b2e0a');
CREATE TABLE health_reports (
    session TEXT PRIMARY KEY,
    told    TEXT NOT NULL
) STRICT, WITHOUT ROWID;
CREATE TABLE upkeep (
    -- The recent sweeps for old work, which tell how much time has passed for certain.
    sweeps TEXT NOT NULL
) STRICT;
INSERT INTO upkeep VALUES('[{"at":"2027-01-04T17:18:53.959139162Z","credit":"0s"}]');
CREATE TABLE task_helpers (
    helper TEXT NOT NULL,
    task   TEXT NOT NULL,
    PRIMARY KEY (helper, task)
) STRICT, WITHOUT ROWID;
INSERT INTO task_helpers VALUES('s_wy14gw6pww','t_16e9ddvrse');
CREATE INDEX sessions_by_name ON sessions (name) WHERE name IS NOT NULL;
CREATE INDEX sessions_by_agent ON sessions (agent);
CREATE INDEX sessions_by_end ON sessions (ended_at);
CREATE INDEX sessions_unsettled ON sessions (id) WHERE unsettled;
CREATE INDEX turns_stalled ON turns (session) WHERE snapshot ->> '$.result.error.code' = 'stalled';
CREATE INDEX inbox_waiting ON inbox (position, until, session, outcome) WHERE outcome IS NULL;
CREATE INDEX inbox_open ON inbox (topic) WHERE outcome IS NULL;
CREATE INDEX alarms_by_due ON alarms (due);
CREATE INDEX workflow_runs_by_name ON workflow_runs (name) WHERE name IS NOT NULL;
CREATE INDEX workflow_runs_open ON workflow_runs (is_open, snapshot ->> 'ended_at');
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
CREATE INDEX spending_by_day ON spending (day) WHERE task IS NOT NULL;
CREATE INDEX spending_by_task ON spending (task) WHERE task IS NOT NULL;
CREATE TRIGGER spending_added AFTER INSERT ON spending BEGIN
    INSERT INTO daily_spending VALUES (new.day, new.agent, new.turns, new.tokens, new.cost)
    ON CONFLICT DO UPDATE
    SET turns = turns + new.turns, tokens = tokens + new.tokens, cost = cost + new.cost;
END;
CREATE INDEX members_by_task ON members (task) WHERE task IS NOT NULL;
CREATE INDEX members_by_parent ON members (parent) WHERE parent IS NOT NULL;
CREATE INDEX members_active ON members (workspace) WHERE standing = 'active';
CREATE INDEX members_ending ON members (key) WHERE standing = 'ending';
CREATE UNIQUE INDEX one_coordinator ON members (workspace)
    WHERE role = 'coordinator' AND standing != 'ended';
CREATE INDEX mail_by_session ON mail (session);
CREATE INDEX child_tasks_by_whole ON child_tasks (whole) WHERE whole IS NOT NULL;
CREATE INDEX child_tasks_by_owner ON child_tasks (owner) WHERE owner IS NOT NULL;
CREATE INDEX child_tasks_live ON child_tasks (workspace) WHERE is_live;
CREATE INDEX messages_by_channel ON messages (channel);
CREATE INDEX readings_by_key ON readings (key);
CREATE INDEX decisions_by_task ON coordinator_decisions (task);
CREATE UNIQUE INDEX decisions_due ON coordinator_decisions (workspace, run) WHERE decision IS NULL;
CREATE UNIQUE INDEX wake_states_scheduled ON wake_states (workspace, agent) WHERE scheduled;
CREATE INDEX wake_states_by_workspace ON wake_states (workspace, agent);
CREATE INDEX wake_states_by_agent ON wake_states (agent);
CREATE INDEX wake_states_by_due ON wake_states (due) WHERE due IS NOT NULL;
CREATE INDEX wake_events_by_time ON wake_events (at);
CREATE INDEX wake_events_by_agent ON wake_events (agent);
CREATE INDEX wake_events_by_session ON wake_events (session);
CREATE INDEX wake_events_by_snapshot ON wake_events (snapshot);
CREATE INDEX wake_events_pending ON wake_events (agent) WHERE pending;
CREATE INDEX wake_tally_by_agent ON wake_tally (agent, at);
CREATE INDEX wake_news_untold ON wake_news (session) WHERE told_at IS NULL;
CREATE INDEX wake_news_told ON wake_news (told_at) WHERE told_at IS NOT NULL;
CREATE INDEX policy_revisions_by_path ON policy_revisions (path);
CREATE INDEX policy_revisions_by_snapshot ON policy_revisions (snapshot);
COMMIT;
PRAGMA user_version = 1;
