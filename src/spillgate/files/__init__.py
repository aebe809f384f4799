"""Reads a user's TOML file into a pydantic model, and says what is wrong with it in the file's own terms."""
