"""The agent frameworks of docs/frameworks.md, each in an environment of its own, against a mock model."""
