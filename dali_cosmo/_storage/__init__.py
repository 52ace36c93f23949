"""Where bytes are: the stores, stamps that notice a change, open files, retries and caches."""
