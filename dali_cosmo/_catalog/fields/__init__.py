"""What is read for each field, and what is delivered."""
