"""Puts the stages together for any framework: options, ranks, reading ahead, the life cycle."""
