"""The public classes, and the configuration that their options give."""
