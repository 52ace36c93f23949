"""The search for *targets*: the cells above a threshold, which `focus` aims crops at.

targets.py  what was found, and how a crop chooses one
search.py   reads every cell of the field once, shared among threads and ranks
kernel.py   compares the cells, and keeps a fair few of those above
"""
