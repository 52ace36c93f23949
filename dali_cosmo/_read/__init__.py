"""Reading: turns a batch's draws into a table of hyperslabs, and copies those into memory."""
