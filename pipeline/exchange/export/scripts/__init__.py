"""Predicts a case as configs/description.json specifies, with full volumes in memory.

An exported bundle has a copy of this package. It must therefore import on Python 3.10, and use only
MONAI, torch, NumPy, SciPy and nibabel. `definitions` in the description explains each operation.
"""
