"""The network wrapper, its tiling, layers and devices, and the model file."""
