"""Reads windows of HDF5 datasets, outside libhdf5 wherever that is provably safe."""
