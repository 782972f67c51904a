"""The `pipeline.loader` function."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.core.errors import PipelineError
from pipeline.data.loader import Loader
from pipeline.strategies.ensemble import load_ensemble


def loader(
    config: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    member: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
) -> Loader:
    """Return the training batches of a config, for a custom training loop.

    Args:
        config: The path of the config file, which needs no `Model` section.
        overrides: Values that replace those of the file, by dotted key.
        member: The index of the ensemble member whose batches are returned.
        rank: The rank whose part of each batch is returned. The default is torchrun's `RANK`, or 0.
        world_size: The number of ranks. The default is torchrun's `WORLD_SIZE`, or 1.

    Returns:
        A loader with the batches that `train` would use. Each iteration yields the next epoch, and
        each batch is a dictionary of tensors by destination group.

    Raises:
        PipelineError: If the config or the data is invalid, `rank` is out of range, or there are
            several ranks and no `Trainer.manual_seed`.
    """
    rank = int(os.environ.get("RANK", 0)) if rank is None else rank
    world_size = world_size or int(os.environ.get("WORLD_SIZE", 1))
    if not 0 <= rank < world_size:
        raise PipelineError(f"expected 0 <= rank < world_size, got {rank=} and {world_size=}")
    ensemble = load_ensemble(config, overrides)
    if world_size > 1 and ensemble.config.is_seed_generated:
        raise PipelineError(
            f"{world_size=} requires Trainer.manual_seed, or each rank would use a different split"
        )
    data_module = ensemble.create_data_module(ensemble.get_member(member), include_validation=False)
    data_module.fill_cache()
    return data_module.create_loaders(rank, world_size)[0]
