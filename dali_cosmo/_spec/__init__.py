"""The spec: its keys, its checks and its YAML form. Nothing here opens an HDF5 file."""
