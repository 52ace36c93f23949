"""The DALI pipeline that takes a batch to its device: external source, pinned memory, records."""
