"""Runs `pipeline.loader`, as a user's training loop would."""

from progress_counter import count_items_until_killed

import pipeline

if __name__ == "__main__":
    loader = pipeline.loader("Config.yml")
    count_items_until_killed(lambda: loader, lambda batch: len(batch["CT"]), 20)
