"""A seeded discrete-event simulator that runs the production admission code."""
