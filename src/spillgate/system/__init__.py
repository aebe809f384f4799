"""What the process itself offers: randomness, the log, threads and locks, and the other workers."""
