"""Zarr, versions 2 and 3. These modules import zarr-python only once a store is opened."""
