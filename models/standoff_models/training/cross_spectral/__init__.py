"""Cross-spectral training methods: the four ICME challenge systems, and the adapter."""
