"""Queries and updates for each stored entity. They run in the caller's transaction."""
