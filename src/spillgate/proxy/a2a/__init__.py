"""A2A in the proxy. `cards` finds the agent, `calls` admits and forwards, and `tasks` holds the slots."""
