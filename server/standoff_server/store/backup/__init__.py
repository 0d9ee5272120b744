"""Backup to one SQLite file, and restore from it into SQLite or PostgreSQL."""
