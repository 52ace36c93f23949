"""What each row of each batch is, as a pure function of its place. Nothing here does I/O."""
