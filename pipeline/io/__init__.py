"""Scan file formats, dataset discovery, case selection and the Zarr store."""
