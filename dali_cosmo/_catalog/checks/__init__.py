"""Every check that needs only metadata."""
