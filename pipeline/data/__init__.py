"""The data path, from the stores of a config to batches of patches."""
