"""`dali-cosmo inspect --spec`: guesses a first spec from what files declare, shapes and names.

The largest dataset on a grid is the *main* one, and says what a sample is. Every other dataset
that each sample can use is a *candidate*. A candidate on the main one's grid becomes a field, and a
small one a label. `assemble.py` goes through the steps in order.

The set of guesses is closed: mend one that is wrong, but add no new one.
"""
