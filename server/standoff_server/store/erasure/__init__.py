"""Erasure of galleries, subjects and photos, and the log that a restore replays."""
