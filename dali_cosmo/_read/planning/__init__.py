"""From a batch's draws to read tasks. Nothing here touches a file.

hyperslabs.py  which cells of which array go where in each sample's cutout
patches.py     cuts cutouts into patches, and sorts the hyperslabs into the order of the files
virtual.py     points the hyperslabs of virtual arrays at their sources
tasks.py       runs those steps, and shares the result among threads
regions.py     for work on every cell, as in `stats`: cuts a whole region into cutouts
"""
