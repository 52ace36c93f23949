"""The CF conventions for packing, coordinates, units and calendars, for every format."""
