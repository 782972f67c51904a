"""The store: a prepared dataset of OME-Zarr images, on a file system or on S3."""
