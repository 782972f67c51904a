"""Process-level services: resource limits, signals, logging, executors and profiling."""
