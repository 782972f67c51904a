"""Metrics that compare a prediction with its reference, block by block and without torch."""
