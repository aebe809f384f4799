"""Benchmarks of `spillgate proxy`."""
