"""Geometry, volumes, statistics, units and errors. Nothing in this package imports torch."""
