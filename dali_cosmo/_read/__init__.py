"""Reading: turns a batch's draws into a table of boxes, and copies those boxes into memory."""
