-- The latest quota that an agent of each provider has reported. The session logs are the source.
CREATE TABLE provider_quotas (
    provider    TEXT PRIMARY KEY,
    -- Milliseconds since 1970.
    reported_at INTEGER NOT NULL,
    report      TEXT NOT NULL
) STRICT;
