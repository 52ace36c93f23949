"""Times `map_sample`, `views`, and `.npz` and FITS files, beside their targets."""
