-- The database's position in its journal. It has one row, or none until a new database is restored.
CREATE TABLE journal_state (
    -- Random, and repeated in the journal's header, so that no other database's journal is applied.
    database_id INTEGER NOT NULL,
    -- The sequence number of the last transaction that changed a journalled row.
    seq         INTEGER NOT NULL,
    -- Whether the last recovery may have lost journalled rows.
    has_gaps    INTEGER NOT NULL
) STRICT;
INSERT INTO journal_state SELECT random(), 0, false
    WHERE EXISTS (SELECT 1 FROM upkeep) OR EXISTS (SELECT 1 FROM tasks);

