"""Picks each batch's samples, crops and symmetries, as a pure function of its position. No I/O."""
