"""The operating system: the C library, mapped files, threads, locks, shared memory and more."""
