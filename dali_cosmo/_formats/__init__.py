"""From a file to descriptions of its arrays and tables. Nothing here reads a sample quickly."""
