"""The importer of MONAI bundles."""
