"""A2A on the wire. `cards` finds the agent, `calls` admits and forwards, and `tasks` holds the slots."""
