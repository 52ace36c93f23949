"""`dali-cosmo preview`: draws pictures of a few samples, as stored and as augmented."""
