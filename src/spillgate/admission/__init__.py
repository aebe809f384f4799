"""The server's decisions. Nothing here reads a clock or waits: time and randomness are passed in."""
