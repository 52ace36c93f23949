"""Puts catalogue, plan, feed and engines together, for any framework."""
