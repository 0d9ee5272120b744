"""Trainable torch networks, and their initialization from ONNX models."""
