"""Seeded workloads and services for the benchmarks that run in virtual time."""
