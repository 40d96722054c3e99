-- The conclusive runs of checks, by tree. The cached results of format 2 are dropped: they lack the
-- output and the test report, and are computed again when they are needed.
DROP TABLE base_results;
CREATE TABLE check_histories (
    position    INTEGER PRIMARY KEY,
    -- A digest of the command and of all else that its result depends on.
    spec_digest TEXT NOT NULL,
    tree        TEXT NOT NULL,
    history     TEXT NOT NULL,
    UNIQUE (spec_digest, tree)
) STRICT;
