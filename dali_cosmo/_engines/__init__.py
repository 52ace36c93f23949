"""The two engines. Each has a share of the work on the host and a share in the graph."""
