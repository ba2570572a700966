"""Dtypes, layouts, and arrays of no particular library."""
