"""From a batch's draws to its read tasks. Nothing here reads a file."""
