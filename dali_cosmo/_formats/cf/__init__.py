"""The CF conventions for packing, coordinates, units and calendars, read alike for every format.

CF (Climate and Forecast) is how netCDF and xarray describe data by attributes. A format supplies
the classes of `attributes.py` and `variables.py`, and the code here interprets what they hold.
"""
