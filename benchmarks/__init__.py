"""Measurements on real servers and in the simulator. Run one at a time, from the project's root."""
