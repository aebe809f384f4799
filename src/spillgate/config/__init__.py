"""A shedder's options: their checks, their sources, and the settings file."""
