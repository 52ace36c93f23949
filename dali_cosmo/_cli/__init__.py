"""The `dali-cosmo` command. `app.py` declares the subcommands, and each has a module or folder."""
