"""The `dali-cosmo` command."""
