"""The "fused" engine: one compiled call reads, *turns* (flips and transposes) and normalises."""
