"""From a label's stored values to those that are delivered."""
