"""The engines: what each reads for a field, and how it *finishes* that into a sample."""
