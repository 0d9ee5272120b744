"""Gallery search, re-ranking, score fusion and match decisions."""
