"""Metrics, test conditions and reports."""
