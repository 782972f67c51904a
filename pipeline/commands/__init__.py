"""The function behind each command. `pipeline.cli` only parses arguments and calls them."""
