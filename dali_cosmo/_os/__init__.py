"""The operating system: the C library, mapped files, threads, shared memory and the machine."""
