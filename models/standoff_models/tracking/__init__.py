"""Face tracking in video, and aggregation of a track's frames."""
