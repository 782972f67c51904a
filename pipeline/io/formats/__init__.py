"""Readers and writers of scan files. `registry` selects one for a path."""
