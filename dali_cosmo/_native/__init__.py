"""How *kernels* (functions compiled by Numba, for the CPU) are built, and what they share."""
