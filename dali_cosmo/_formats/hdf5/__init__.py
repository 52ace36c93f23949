"""HDF5 and netCDF-4. Nothing outside this folder reads through h5py."""
