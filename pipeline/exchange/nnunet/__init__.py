"""The import of nnU-Net v2 results directories. It does not require nnU-Net."""
