"""`check`: counts and memory, and a file for each kind of likely mistake."""
