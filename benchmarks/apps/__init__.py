"""The services that the benchmarks put under load."""
