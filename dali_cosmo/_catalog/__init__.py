"""Which samples a split has, where they are stored, and what shape they take.

`saved.py` loads a `Catalog` (`catalog.py`), or has `build.py` make one, in these steps:

scan/     reads the files' metadata, and makes groups of samples
splits/   keeps those of one split
fields/   fits the spec to the shapes: what is stored, what is read, and what is delivered
labels/   gives each sample its labels
checks/   refuses files that would give a wrong batch
"""
