"""A loader's start, its saved state and its end."""
