"""Trains with the `pipeline` package in `source_directory`, and counts the optimizer steps."""

import itertools
import sys
from importlib import import_module

from progress_counter import get_settings, increment_counter
from torch.optim.optimizer import register_optimizer_step_post_hook

WARMUP_STEP_COUNT = 3

step_indices = itertools.count()
register_optimizer_step_post_hook(
    lambda *_: increment_counter(next(step_indices) >= WARMUP_STEP_COUNT)
)
sys.path.insert(0, get_settings()["source_directory"])
import_module("pipeline").train(get_settings()["config_path"], cpu=1)
