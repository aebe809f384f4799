"""What the benchmarks share: cores, servers, peers and the TCK."""
