"""Trials that need size or time, against real servers on loopback. They need Linux."""
