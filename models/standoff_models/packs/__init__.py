"""Packs: bundles of models, with their manifests and calibrations."""
