"""The config schema, YAML loading, and instantiation of the classes that a config names."""
