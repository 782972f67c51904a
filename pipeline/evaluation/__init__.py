"""Matching predictions with references, and reporting their metrics. It does not load torch."""
