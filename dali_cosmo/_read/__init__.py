"""From draws to a table of boxes, and from that table to stored values in memory."""
