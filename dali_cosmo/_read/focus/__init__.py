"""The search for the cells that `focus` aims crops at."""
