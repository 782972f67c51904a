"""The planner, which derives a config from the statistics of a store, a device and a time."""
