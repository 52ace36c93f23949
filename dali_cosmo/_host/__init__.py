"""The "fused" engine: one compiled call reads, turns and normalises a slice of a batch."""
