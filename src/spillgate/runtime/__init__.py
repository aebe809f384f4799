"""Drives the core with real clocks, locks, threads and event loops."""
