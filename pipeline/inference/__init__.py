"""Prediction on full cases, and the writing of the results."""
