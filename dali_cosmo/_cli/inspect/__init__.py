"""`dali-cosmo inspect`: lists what some files hold, or guesses a first spec for them.

`survey.py` opens the files. From its result, `listing.py` prints tables, and `guess/` makes a spec.
"""
