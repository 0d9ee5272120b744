"""Models of Standoff: packs, inference, detection, alignment, tilt and simulators."""
