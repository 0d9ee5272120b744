"""Score normalization and false-match rate estimation, and the fitting of calibrations."""
