"""Persistent storage, the source of truth. The same SQL runs on SQLite and PostgreSQL."""
