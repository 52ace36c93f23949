"""`dali-cosmo check`: reports what a run would get from a spec, and warns of likely mistakes.

`command.py` runs the checks. Most other modules look for one kind of mistake, in functions named
`check_...` that yield the texts of warnings.
"""
