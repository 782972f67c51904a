"""Speed and memory comparisons with other frameworks. See `python -m benchmarks --help`."""
