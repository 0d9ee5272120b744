"""Background tasks of the API process: expiry, reindexing and backfills."""
