"""Small programs that use Spillgate. Each says at its top how to run it."""
