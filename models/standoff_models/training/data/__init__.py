"""Training data: portrait loading, face synthesis and simulated degradation."""
