"""Threads that fill batch buffers ahead of the training step."""
