"""Inference sessions, and the graph rewrites that each execution provider needs."""

import os

# ONNX Runtime reads this at import time. Some builds send telemetry unless it is set.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
