"""The benchmark suites. Each defines `run_suite(context)`, which adds its tables to `context`."""
