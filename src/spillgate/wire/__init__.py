"""The grammar of the headers and bodies that servers and callers exchange."""
