"""Spillgate keeps a service doing its most important work when demand passes capacity."""
