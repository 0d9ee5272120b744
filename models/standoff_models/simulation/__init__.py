"""Simulation of turbulence, infrared emission and image defects. Not imported by serving code."""
